# TorchDiff's schedules, to the step.
_target_: mdlm.optim.torchdiff_schedule.TorchDiffSchedule
warmup_steps: 1000
floor: 0.12  # the last rate, as a share of optimizer.lr
decay_steps: null  # null: decay_ratio of the run
decay_ratio: 0.1  # null: all that follows the warm-up
shape: cosine  # or linear, 1-sqrt
