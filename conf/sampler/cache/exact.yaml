_target_: mdlm.sampling.ExactCache
