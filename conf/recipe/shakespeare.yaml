# @package _global_
# The demo: a few minutes on two cores. It suits any text of a few hundred KB or more.
defaults:
  - override /lr_schedule: linear
  - override /masking: cosine  # the same bound with less noise: see experiments/masking

trainer:
  steps: 2400
  batch_size: 16
  seq_len: 128
  log_every: 20
  eval_draws: 2
  prompts: ["", ""]
optimizer:
  lr: 7.0e-3
lr_schedule:
  warmup_steps: 30
