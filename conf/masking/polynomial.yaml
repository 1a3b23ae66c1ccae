_target_: mdlm.diffusion.Polynomial
power: 2.0  # the masking rate is t to this power
