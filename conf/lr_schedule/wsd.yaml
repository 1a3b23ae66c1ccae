_target_: mdlm.optim.WSD
floor: 0.0  # the last learning rate, as a share of optimizer.lr
decay_fraction: 0.3  # the share of the steps after warm-up over which the learning rate falls
