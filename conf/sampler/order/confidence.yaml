_target_: mdlm.sampling.Confidence
