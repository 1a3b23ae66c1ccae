# The training loss is then no bound; val/nelbo still is.
_target_: mdlm.diffusion.Clipped
low: 0.3
high: 0.8
