# @package _global_
# Fewer forward passes: mdlm train recipe=distill init_from=RUN data.path=PROMPTS
defaults:
  - override /task: distill
  - override /optimizer: adamw
  - override /lr_schedule: linear

data:
  path: null  # required
trainer:
  steps: 500
  batch_size: 64
  eval_every: 100
  eval_tokens: 32768
  prompts: []
save:
  every: 100
  best: false  # there is no val/nelbo to go by
