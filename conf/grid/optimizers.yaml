# @package _global_
# Muon against AdamW, each at its own best learning rate: 30 arms. These suit the demo; lower them for a larger model.
hydra:
  sweeper:
    params:
      optimizer: muon_adamw,adamw
      optimizer.lr: 0.0005,0.001,0.002,0.004,0.008
      seed: 0,1,2
