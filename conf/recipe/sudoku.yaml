# @package _global_
# A model that solves under half of the 4 × 4 Sudoku of `mdlm puzzles`, as a start for recipe=grpo. It takes seconds.
defaults:
  - override /model: sudoku

data:
  path: null  # required
  tokenizer: bytes
  answer_tail: 0
trainer:
  steps: 160
  batch_size: 32
  seq_len: 56
  log_every: 20
  eval_tokens: 8192
  prompts: []
