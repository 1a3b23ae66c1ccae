# 19M parameters in the layers.
defaults: [shared/transformer, _self_]

dim: 512
layers: 6
heads: 8
ff_dim: 1408
