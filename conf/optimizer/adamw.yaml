_target_: mdlm.optim.AdamW
_partial_: true
lr: 1.0e-3
weight_decay: 0.01  # not applied to gains and biases
betas: [0.9, 0.95]
eps: 1.0e-8
