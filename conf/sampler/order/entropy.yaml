_target_: mdlm.sampling.Entropy
