# The reverse of the masking process (MDLM).
defaults:
  - base/keys
  - order: random
  - cache: exact
  - _self_

pace:
  _target_: mdlm.sampling.Ancestral
  steps: null  # for the whole text; null is a step a token
