_target_: mdlm.diffusion.MaskedDiffusion
schedule: ${masking}  # set by the masking group
time_sampling: ${time_sampling}  # set by the time_sampling group
weighting: ${weighting}  # set by the weighting group
complementary: false  # also train on a copy of each sequence with the opposite mask: twice the work
min_rate: 1.0e-3  # floor on the masking rate, which caps a token's weight
