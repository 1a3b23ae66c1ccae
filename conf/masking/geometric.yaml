_target_: mdlm.diffusion.Geometric
low: 1.0e-4  # the noise at t = 0; the masking rate is 1 - exp(-noise)
high: 20.0  # the noise at t = 1
