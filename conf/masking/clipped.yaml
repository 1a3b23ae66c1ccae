# The training loss is then no NELBO; val/nelbo still is.
_target_: mdlm.diffusion.Clipped
low: 0.3  # the lowest masking rate
high: 0.8  # the highest
