# @package _global_
# From distilroberta-base to a diffusion model, in five minutes on two cores: mdlm train recipe=adapt_laptop data.path=TEXT
defaults:
  - override /optimizer: adamw
  - override /lr_schedule: linear

init_from: distilbert/distilroberta-base
data:
  path: null  # required
trainer:
  steps: 60
  batch_size: 8
  seq_len: 128
  eval_tokens: 8192
  eval_draws: 1
  sample_length: 40
  prompts: ["The city council", "My favourite"]
