# 308M parameters in the layers: GPT-2 medium's size.
defaults: [shared/transformer, _self_]

dim: 1024
layers: 24
heads: 16
ff_dim: 2816
