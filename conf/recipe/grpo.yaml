# @package _global_
# Reinforcement learning: mdlm train recipe=grpo init_from=RUN data.path=PROMPTS task.reward=MODULE.FUNCTION
defaults:
  - override /task: grpo
  - override /optimizer: muon_adamw
  - override /lr_schedule: linear

data:
  path: null  # required
trainer:
  steps: 1000
  batch_size: 64  # completions
  eval_every: 100
  eval_tokens: 32768
  prompts: []
save:
  every: 100
  best: false  # there is no val/nelbo to go by
