# @package _global_
# Preferences: mdlm train recipe=dpo init_from=RUN data.path=PAIRS
defaults:
  - override /task: dpo
  - override /optimizer: adamw
  - override /lr_schedule: linear

data:
  path: null  # required
trainer:
  epochs: 1
  eval_every: 100
  eval_draws: 2
  eval_tokens: 32768
  prompts: []
save:
  best: false  # the lowest val/nelbo is not the aim
