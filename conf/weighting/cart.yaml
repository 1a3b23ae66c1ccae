_target_: mdlm.diffusion.Cart
p: 0.3  # a visible token at distance d adds (p/2) (1-p)^(d-1) to the weight
