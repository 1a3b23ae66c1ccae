_target_: mdlm.sampling.NoCache
