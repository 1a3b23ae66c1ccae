# @package _global_
# Muon against AdamW, each at its own best rate: 30 arms. The rates suit model=tiny; lower them for a larger one.
hydra:
  sweeper:
    params:
      optimizer: muon_adamw,adamw
      optimizer.lr: 0.001,0.002,0.004,0.008,0.016
      seed: 0,1,2
