_target_: mdlm.diffusion.Cosine
