# Muon for hidden matrices; AdamW for embeddings, the head, gains and biases.
defaults:
  - adamw
  - _self_

_target_: mdlm.optim.MuonAdamW
momentum: 0.95
nesterov: true
ns_steps: 5
coefficients: jordan  # or polar_express; or [a, b, c] for all Newton-Schulz steps, or a list of one for each
scaling: match_adamw  # or original, spectral: both want an lr near 0.02
adamw_lr_scale: 1.0  # AdamW's parameters take this times lr
decay_embedding: true  # false: no weight decay on the embedding and the head
cautious: false  # decay only the entries of a hidden matrix that the update shrinks
