# The ELBO, mixed with an upper bound where the advantage is negative (SPG).
_target_: mdlm.diffusion.estimators.Sandwich
draws: 2
exponent: 1.5  # of the upper bound
