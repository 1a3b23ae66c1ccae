# All candidates that are sure enough, a block at a time (Fast-dLLM). Try sampler/cache=prefix or dual.
defaults:
  - base/keys
  - order: confidence
  - cache: exact
  - _self_

pace:
  _target_: mdlm.sampling.Threshold
  threshold: 0.9  # the score from which a candidate is revealed
block_size: 32
