_target_: mdlm.optim.Constant
warmup_steps: 100
