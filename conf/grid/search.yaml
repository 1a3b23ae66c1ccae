# @package _global_
# Optuna's search over the learning rate and the weight decay.
defaults:
  - override /hydra/sweeper: optuna

hydra:
  sweeper:
    n_trials: 20
    n_jobs: 1  # trials proposed at a time; with a launcher, as many as run together
    sampler:
      seed: 0  # a second run proposes the same trials, and so skips the finished ones
    params:
      optimizer.lr: tag(log, interval(3e-4, 3e-2))
      optimizer.weight_decay: tag(log, interval(1e-3, 0.3))
