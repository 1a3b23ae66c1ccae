# For debugging: every step has the same times, masks and truncation.
repeat_noise:
  _target_: mdlm.diffusion.RepeatNoise
  seed: 0  # of the noise that every step repeats
