# @package _global_
# Every masking schedule: 15 arms.
hydra:
  sweeper:
    params:
      masking: linear,cosine,polynomial,geometric,clipped
      seed: 0,1,2
