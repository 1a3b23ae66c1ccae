_target_: mdlm.diffusion.Elbo
