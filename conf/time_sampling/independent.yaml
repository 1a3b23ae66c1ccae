_target_: mdlm.diffusion.Independent
