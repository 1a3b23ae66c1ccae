_target_: mdlm.optim.WSD
warmup_steps: 100
floor: 0.0  # the last rate, as a share of optimizer.lr
decay_fraction: 0.3  # of the steps after warm-up
