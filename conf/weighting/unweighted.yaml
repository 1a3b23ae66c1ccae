_target_: mdlm.diffusion.Unweighted
