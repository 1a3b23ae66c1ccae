_target_: mdlm.diffusion.StepElbo
steps: 1000  # T, the sampler's steps
