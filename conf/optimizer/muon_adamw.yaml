# Muon for hidden matrices; AdamW for embeddings, the head, gains and biases.
defaults:
  - adamw
  - _self_

_target_: mdlm.optim.MuonAdamW
momentum: 0.95  # Muon's decay of its mean gradient
nesterov: true  # look ahead along that momentum
ns_steps: 5  # Newton-Schulz steps that orthogonalise an update
coefficients: jordan  # of Newton-Schulz: jordan, polar_express, [a, b, c] for all its steps, or a list of one for each
scaling: match_adamw  # of Muon's update: match_adamw, or original or spectral, which want an lr near 0.02
decay_embedding: true  # false: no weight decay on the embedding and the head
cautious: false  # decay only the entries of a hidden matrix that the update shrinks
