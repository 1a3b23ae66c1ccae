_target_: mdlm.optim.Linear
floor: 0.0  # the last learning rate, as a share of optimizer.lr
