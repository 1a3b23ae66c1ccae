_target_: mdlm.diffusion.Geometric
low: 1.0e-4
high: 20.0
