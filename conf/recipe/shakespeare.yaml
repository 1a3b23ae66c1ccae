# @package _global_
# The bundled text as bytes: a few minutes on two cores.
defaults:
  - override /model: tiny
  - override /lr_schedule: linear
  - override /masking: cosine  # the same bound with less noise: see experiments/masking

trainer:
  steps: 2400
  batch_size: 16
  seq_len: 128
  log_every: 20
  eval_draws: 2
  prompts: ["", ""]
lr_schedule:
  warmup_steps: 30
