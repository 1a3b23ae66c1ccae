_target_: mdlm.diffusion.Cart
p: 0.3
