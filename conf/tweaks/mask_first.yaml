# For debugging: the first positions are masked, in place of random ones.
mask_first:
  _target_: mdlm.diffusion.MaskFirst
