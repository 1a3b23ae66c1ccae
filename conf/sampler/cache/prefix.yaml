_target_: mdlm.sampling.PrefixCache
