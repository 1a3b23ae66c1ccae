defaults:
  - command
  - _self_
  - task: denoise  # what is optimised
  - model: auto  # the network
  - adapter: none  # what is trained in place of all its weights
  - optimizer: muon_adamw  # what turns gradients into updates
  - lr_schedule: wsd  # the share of optimizer.lr at each step
  - objective: mdlm  # what is masked and scored, and who sees whom
  - masking: linear  # the masking rate at each time
  - time_sampling: stratified  # how the times of a step's sequences are drawn
  - weighting: elbo  # what a masked token's loss counts for
  - tweaks: none  # changes to the training noise; several may be listed
  - data: files  # what to learn from
  - curriculum: constant  # how sequence length, batch size and mixture change during the run
  - hardware: auto  # where and how fast it runs
  - sampler: default  # how samples are drawn
  - tracker: local  # where metrics go, beside the run folder; several may be listed
  - diagnostics: basic  # further measurements; several may be listed
  - recipe: auto  # a whole run, as changes to the defaults
  - grid: null  # a named sweep

seed: 0  # of the initial weights, the order of the data, the noise and the samples
run_dir: null  # the run's folder, from which the same command continues; null: a fresh one under runs/ or multirun/
name: null  # of the run in trackers; null: its folder's, or in a multirun what the sweep varies
group: null  # of the run in trackers; null: none, or in a multirun the sweep's name
tags: []  # of the run in trackers
init_from: null  # start at step 0 from these weights, with their architecture and tokenizer
resume_from: null  # continue another run's whole state in this run's folder
resume_optimizer: true  # false: resume_from leaves the optimiser's state out
start_step: null  # the first step of a run that resumes nothing; null: 1
allow_changes: false  # true, or a list of keys and groups, that may differ from the checkpoint's
dry_run: false  # check everything, print the plan, train nothing
planned_mfu: 0.4  # what a dry run's hours assume

optimizer:
  _partial_: true  # whichever is chosen, it is built later, from the model's parameters
  lr: auto  # the peak learning rate; auto: from the model's width, the batch size and the steps

lr_schedule:
  warmup_steps: auto  # over which the learning rate rises to optimizer.lr; auto: 5% of the run, at most 2,000

trainer:
  steps: null  # the length of the run, in optimiser steps; with none of the three, the corpus and the model set it
  tokens: null  # or in tokens, such as 1e9
  epochs: null  # or in epochs
  batch_size: auto  # sequences in a step, over all devices; auto: grows with the length of the run
  seq_len: auto  # tokens in a sequence; auto: grows with the model's width, or is an image and its label
  grad_clip: 1.0  # the largest global norm of the gradient; null: no limit
  ema_decay: null  # of a moving average of the weights, which is then validated, sampled and kept; null: none
  max_skipped_steps: 20  # fail after this many steps in a row that are not finite, or whose weights are not fit to save
  max_hours: null  # save and stop after this long, with exit status 75
  log_every: 10  # steps between lines of metrics.jsonl
  eval_every: 500  # steps between validations; null: only at the last step
  eval_tokens: 131072  # at most this many validation tokens
  eval_draws: 4  # maskings of each validation sequence
  sample_every: null  # steps between samples; null: only at the last step
  sample_length: 128  # tokens in a sample, as far as the context allows
  prompts: [""]  # a sample continues each; []: no samples
  samples_per_class: 4  # for images, in place of prompts; 0: no samples

save:
  every: 1000  # steps between checkpoints; null: only at the last step, at a new best and on a stop
  keep: 2  # how many of the newest checkpoints stay
  best: true  # also save and keep the one with the lowest val/nelbo
  dir: null  # the checkpoints' folder; null: checkpoints/ in run_dir
  background: true  # save while training goes on; false: it waits
  dtype: float32  # or bfloat16, of the final model/; checkpoints are always float32

hub:
  repo_id: null  # OWNER/NAME: upload checkpoints and the model there, and continue from it
  private: true  # make a new repo private, and refuse a repo or a job's bucket that is public
  squash: false  # also erase the repo's history whenever a checkpoint is deleted
