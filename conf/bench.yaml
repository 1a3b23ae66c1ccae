defaults:
  - train
  - _self_

warmup: 3  # steps that are not timed, since they compile
timed: 10  # steps, of which the median speed is reported
output: null  # a JSON file for the figures
