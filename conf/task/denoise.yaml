defaults:
  - _self_
  - loss: cross_entropy  # of each scored token; see docs/extending.md for one of your own

_target_: mdlm.training.tasks.Denoise
