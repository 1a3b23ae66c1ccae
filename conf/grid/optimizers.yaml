# @package _global_
# Muon against AdamW, each at its own best rate: 30 arms. The rates suit model=tiny; lower them for a larger one.
hydra:
  sweeper:
    params:
      optimizer: muon_adamw,adamw
      optimizer.lr: 0.0025,0.005,0.01,0.02,0.04
      seed: 0,1,2
