# Mostly middling times. It lowers val/nelbo sooner, and train/loss is then no NELBO.
_target_: mdlm.diffusion.Bell
width: 1.0  # the standard deviation of a time's log-odds
