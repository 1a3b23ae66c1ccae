_target_: mdlm.diffusion.StepElbo
steps: 1000  # of the sampler whose NELBO this is
