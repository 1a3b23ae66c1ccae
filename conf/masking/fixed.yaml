# One rate for every row. The training loss is then no bound; val/nelbo still is.
_target_: mdlm.diffusion.Fixed
rate: 0.5  # the probability that a token is masked
