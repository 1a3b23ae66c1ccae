# The training loss is then no bound; val/nelbo still is.
_target_: mdlm.diffusion.Clipped
low: 0.3  # the lowest masking rate
high: 0.8  # the highest
