_target_: mdlm.diffusion.Polynomial
power: 2.0
