_target_: mdlm.sampling.DualCache
