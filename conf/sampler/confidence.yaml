# The surest candidates first (LLaDA). With no prompt it tends to repeat itself: watch the entropy.
defaults:
  - base/keys
  - order: confidence
  - cache: exact
  - _self_

pace:
  _target_: mdlm.sampling.Even
  steps: null  # for the whole text; null is a step a token
