# One token a step in random order: an exact sample of the model (arXiv 2409.02908).
defaults:
  - base/keys
  - order: random
  - cache: exact
  - _self_

pace:
  _target_: mdlm.sampling.Even
  steps: null  # for the whole text; null is a step a token
