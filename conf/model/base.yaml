# 85M parameters in the layers: GPT-2 small's size.
defaults: [shared/transformer, _self_]

dim: 768
layers: 12
heads: 12
ff_dim: 2048
