# The exact probability of the sampler's own steps.
_target_: mdlm.diffusion.estimators.Trajectory
max_views: 8  # forward passes that are trained on; of more, it samples the least certain ones, without bias
