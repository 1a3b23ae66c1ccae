# The sequence's ELBO (ESPO).
_target_: mdlm.diffusion.estimators.Elbo
draws: 2  # pairs of complementary masks
