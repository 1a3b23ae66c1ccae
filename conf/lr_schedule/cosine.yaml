_target_: mdlm.optim.Cosine
floor: 0.1  # the last learning rate, as a share of optimizer.lr
