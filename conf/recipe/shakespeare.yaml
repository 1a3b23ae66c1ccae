# @package _global_
# The demo: a few minutes on two cores. It suits any text of a few hundred KB or more.
trainer:
  steps: 3000
  batch_size: 32
  seq_len: 128
  log_every: 50
  eval_every: 500
  prompts: ["", "", ""]
optimizer:
  lr: 5.0e-3
