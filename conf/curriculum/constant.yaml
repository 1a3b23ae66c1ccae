# trainer.seq_len, trainer.batch_size and data.weights hold for the whole run.
_target_: mdlm.data.Constant
