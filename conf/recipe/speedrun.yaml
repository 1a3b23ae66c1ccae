# @package _global_
# The quickest way to 1.90 nats a byte (2.74 bits) on the bundled text that we know: see experiments/speedrun.
defaults:
  - override /optimizer: muon_short
  - override /lr_schedule: linear
  - override /time_sampling: bell

data:
  tokenizer: bpe
trainer:
  steps: 128
  batch_size: 16
  seq_len: 64
  eval_draws: 2
  prompts: ["", ""]
optimizer:
  lr: 1.0e-2
