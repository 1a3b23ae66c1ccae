_target_: mdlm.loss.CrossEntropy
