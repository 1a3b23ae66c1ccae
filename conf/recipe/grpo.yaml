# @package _global_
# Reinforcement learning: mdlm train recipe=grpo init_from=RUN data.path=PROMPTS task.reward=MODULE.FUNCTION
defaults:
  - override /task: grpo
  - override /optimizer: adamw
  - override /lr_schedule: linear

data:
  path: null  # required
trainer:
  steps: 300
  batch_size: 128  # completions
  eval_every: 50
  eval_tokens: 32768
  prompts: []
save:
  every: 50
  best: false  # there is no val/nelbo to go by
