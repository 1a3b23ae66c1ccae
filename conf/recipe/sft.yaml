# @package _global_
# Fine-tuning on chat: mdlm train recipe=sft init_from=RUN data.path=CHAT
defaults:
  - override /lr_schedule: cosine

data:
  path: null  # required
trainer:
  epochs: 4
  eval_every: 100
  prompts: []
lr_schedule:
  warmup_steps: 10
