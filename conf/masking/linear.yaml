_target_: mdlm.diffusion.Linear
