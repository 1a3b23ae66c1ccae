_target_: mdlm.diffusion.MaskedDiffusion
schedule: ${masking}
time_sampling: ${time_sampling}
weighting: ${weighting}
complementary: false  # also train on a copy of each row with the opposite mask: twice the work
min_rate: 1.0e-3  # floor on the masking rate, which caps a token's weight
