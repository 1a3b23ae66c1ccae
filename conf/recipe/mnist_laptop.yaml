# @package _global_
# Class-conditional digits in about half an hour of one core: see experiments/mnist.
defaults:
  - override /data: mnist
  - override /model: mnist_laptop
  - override /lr_schedule: linear

trainer:
  steps: 4000
  batch_size: 8
  seq_len: null
  log_every: 20
  eval_every: 500
  eval_draws: 1
  sample_every: 2000
  samples_per_class: 2
optimizer:
  lr: 1.0e-2
lr_schedule:
  warmup_steps: 30
sampler:
  guidance: 1.0
