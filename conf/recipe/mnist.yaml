# @package _global_
# Class-conditional digits with the settings of triloy8/diffusionLM. It needs a GPU: see docs/images.md.
defaults:
  - override /data: mnist
  - override /model: mnist
  - override /optimizer: adamw
  - override /lr_schedule: constant

trainer:
  steps: 120000
  batch_size: 256
  seq_len: null
  grad_clip: 3.0
  eval_every: 250
  eval_tokens: 1048576
  eval_draws: 1
  sample_every: 2500
  samples_per_class: 8
optimizer:
  lr: 3.0e-3
  betas: [0.9, 0.95]
  weight_decay: 0.1
lr_schedule:
  warmup_steps: 200
sampler:
  guidance: 1.0
