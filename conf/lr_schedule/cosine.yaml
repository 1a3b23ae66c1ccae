_target_: mdlm.optim.Cosine
warmup_steps: 100
floor: 0.1  # the last rate, as a share of optimizer.lr
