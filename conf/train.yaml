defaults:
  - command
  - _self_
  - model: tiny
  - optimizer: muon_adamw
  - lr_schedule: wsd
  - objective: mdlm
  - masking: linear
  - time_sampling: stratified
  - weighting: elbo
  - tweaks: none
  - data: files
  - curriculum: constant
  - hardware: auto
  - sampler: default
  - tracker: local
  - diagnostics: basic
  - recipe: shakespeare
  - grid: null

seed: 0
run_dir: null  # null: a fresh folder under runs/, or one for each arm of a sweep
name: null  # in trackers; null: the run folder's name, or in a multirun what the sweep varies
group: null  # in trackers; null: none, or in a multirun the sweep's name
tags: []  # in trackers
init_from: null  # start at step 0 from these weights, with their architecture and tokenizer
resume_from: null  # continue another run's whole state in this run's folder
resume_optimizer: true  # false: resume_from leaves the optimiser's state out
start_step: null  # the first step of a run that resumes nothing; null: 1
allow_changes: false  # true, or a list of keys and groups, that may differ from the checkpoint's
dry_run: false  # check everything, print the plan, train nothing
planned_mfu: 0.4  # what a dry run's hours assume

trainer:
  steps: null  # the length of the run, in optimiser steps
  epochs: null  # or in passes over the data
  batch_size: 32  # rows in a step, over all devices
  seq_len: 512  # tokens in a row; null: an image and its label
  grad_clip: 1.0  # of the global norm; null: none
  ema_decay: null  # validate, sample and keep a moving average of the weights
  max_skipped_steps: 20  # stop after this many non-finite steps in a row
  max_hours: null  # save and stop after this long
  log_every: 10
  eval_every: 500  # null: only at the last step
  eval_tokens: 131072  # at most this many validation tokens
  eval_draws: 4  # maskings of each validation row
  sample_every: null  # null: only at the last step
  sample_length: 128  # tokens, as far as the context allows
  prompts: [""]  # []: no samples
  samples_per_class: 4  # for images, in place of prompts; 0: no samples

save:
  every: 1000  # null: only at the last step, at a new best and on a stop
  keep: 2  # the newest checkpoints
  best: true  # also save and keep the one with the lowest val/nelbo
  dir: null  # null: checkpoints/ in run_dir
  background: true  # false: training waits for each save
  dtype: float32  # or bfloat16, of the final model/; checkpoints are always float32

hub:
  repo_id: ${oc.env:HF_REPO_ID,null}  # OWNER/NAME: upload checkpoints and the model there, and continue from it
  private: true  # if the repo is new
  squash: false  # erase the repo's history whenever a checkpoint is deleted, so that its storage is freed
