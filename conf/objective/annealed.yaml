# For init_from an autoregressive model: attention is causal at first, and opens up step by step.
defaults:
  - mdlm
  - _self_

_target_: mdlm.diffusion.Annealed
anneal_steps: 1000  # steps until attention is bidirectional; keep it well below trainer.steps
