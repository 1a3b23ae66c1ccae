_target_: mdlm.sampling.Random
