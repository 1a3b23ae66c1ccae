# Muon for hidden matrices; AdamW for embeddings, the head, gains and biases.
defaults:
  - adamw
  - _self_

_target_: mdlm.optim.MuonAdamW
momentum: 0.95
nesterov: true
ns_steps: 5
coefficients: [3.4445, -4.7750, 2.0315]  # one triple for all Newton-Schulz steps, or a list of one for each
scaling: match_adamw  # or original, spectral: both want an lr near 0.02
