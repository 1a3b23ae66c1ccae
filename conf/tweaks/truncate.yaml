truncate:
  _target_: mdlm.diffusion.Truncate
  probability: 0.01  # that a step's sequences are all cut to one random length
