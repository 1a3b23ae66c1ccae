# @package _global_
# Muon against AdamW, each at its own best learning rate: 30 arms. These suit model=tiny; lower them for a larger one.
hydra:
  sweeper:
    params:
      optimizer: muon_adamw,adamw
      optimizer.lr: 0.0025,0.005,0.01,0.02,0.04
      seed: 0,1,2
