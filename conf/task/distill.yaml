# Distillation to few forward passes, for sampler=threshold.
_target_: mdlm.training.tasks.Distill
length: auto
block_size: 32  # tokens of a completion that are finished at a time, as by sampler=threshold
entropy_weight: 2.0  # of the entropy of the tokens that the student has right
chat: auto
