_target_: mdlm.diffusion.Autoregressive
