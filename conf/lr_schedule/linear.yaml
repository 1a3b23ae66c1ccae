_target_: mdlm.optim.Linear
warmup_steps: 100
floor: 0.0  # the last rate, as a share of optimizer.lr
