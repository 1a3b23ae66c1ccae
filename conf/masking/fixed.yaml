# One masking rate for every sequence. The training loss is then no NELBO; val/nelbo still is.
_target_: mdlm.diffusion.Fixed
rate: 0.5  # the probability that a token is masked
