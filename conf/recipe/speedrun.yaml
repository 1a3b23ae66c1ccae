# @package _global_
# The quickest way to val/nelbo 1.90 on the bundled text that we know: see experiments/speedrun.
defaults:
  - override /model: local
  - override /optimizer: muon_short
  - override /lr_schedule: linear
  - override /masking: clipped

trainer:
  steps: 3500
  batch_size: 16
  seq_len: 128
  log_every: 20
  eval_draws: 2
  prompts: ["", ""]
optimizer:
  lr: 1.0e-2
  weight_decay: 0.05
lr_schedule:
  warmup_steps: 30
