# Muon, with each neuron's update divided by its running size.
defaults:
  - muon_adamw
  - _self_

_target_: mdlm.optim.NorMuonAdamW
