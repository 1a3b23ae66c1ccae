# muon_adamw with less momentum, which suits runs of a few thousand steps.
defaults:
  - muon_adamw
  - _self_

momentum: 0.9
