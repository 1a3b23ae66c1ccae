# Shared by every command: Hydra itself writes no folder and sets up no logging.
defaults:
  - _self_
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    subdir: .  # train names each arm's folder from its settings
