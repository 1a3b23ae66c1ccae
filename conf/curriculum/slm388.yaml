# TorchDiff's curriculum, whose 85,000 steps become fractions of trainer.steps.
_target_: mdlm.data.Phased
phases:  # each changes seq_len, batch_size or weights after a step or a fraction of the run
  - {after: 0, weights: {sft: 0}}
  - {after: 25/85, ramp_until: 65/85, weights: {sft: 0.08}}
  - {after: 75/85, seq_len: x2, batch_size: x1/2}
