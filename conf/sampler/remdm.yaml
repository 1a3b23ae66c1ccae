# Ancestral steps that may mask a token again (ReMDM). The paper also sets top_p to 0.9.
defaults:
  - base/keys
  - order: random
  - cache: exact
  - _self_

pace:
  _target_: mdlm.sampling.Remasking
  steps: null  # for the whole text; null is a step a token
  cap: 0.008  # the paper's "cap" variant; for its "rescale", set cap=1 and rescale=0.015
  rescale: 1.0  # a share of the largest probability of masking again that keeps the schedule
