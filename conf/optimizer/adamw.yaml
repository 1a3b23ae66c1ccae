_target_: mdlm.optim.AdamW
weight_decay: 0.01  # decoupled; not applied to gains and biases
betas: [0.9, 0.95]  # AdamW's decay of its two moments
eps: 1.0e-8  # added to AdamW's divisor
spelling_lr_scale: auto  # tokens that are spelt alike share updates of the head at this times its learning rate; auto: 0.5 for a new BPE, and else 0
adamw_lr_scale: auto  # all but the hidden matrices take this times lr; auto: 1, but for a new BPE 8, or under Muon's match_adamw 2
