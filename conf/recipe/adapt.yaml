# @package _global_
# From an encoder or an autoregressive model to a diffusion one: mdlm train recipe=adapt init_from=MODEL data.path=TEXT
defaults:
  - override /optimizer: adamw
  - override /lr_schedule: linear

data:
  path: null  # required
