# Chosen by the measurements in docs/sampling.md.
defaults:
  - base/keys
  - order: random
  - cache: exact
  - _self_

pace:
  _target_: mdlm.sampling.Even
  steps: null  # for the whole text; null is a step a token
