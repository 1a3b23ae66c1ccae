_target_: mdlm.diffusion.Stratified
