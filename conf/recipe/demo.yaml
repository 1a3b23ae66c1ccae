# @package _global_
# recipe=auto on the bundled text, cut to under four minutes on two cores.
defaults:
  - override /optimizer: muon_short
  - override /lr_schedule: linear

trainer:
  steps: 1226  # eight epochs
  batch_size: 16
  log_every: 20
  eval_draws: 2
  prompts: ["", ""]
