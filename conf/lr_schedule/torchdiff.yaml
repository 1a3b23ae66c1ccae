# TorchDiff's schedules, to the step.
_target_: mdlm.optim.TorchDiffSchedule
warmup_steps: 1000  # TorchDiff's default
floor: 0.12  # the last learning rate, as a share of optimizer.lr
decay_steps: null  # the last steps, over which the learning rate falls; null: decay_ratio of the run
decay_ratio: 0.1  # their share of the run; null: all that follows the warm-up
shape: cosine  # of the fall: cosine, linear or 1-sqrt
