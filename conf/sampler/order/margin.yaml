_target_: mdlm.sampling.Margin
