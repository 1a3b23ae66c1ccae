# Seed-OSS-36B's architecture, as init_from reads it: 36.15B parameters with its 155,136 tokens.
defaults: [shared/transformer, _self_]

dim: 5120
layers: 64
heads: 80
ff_dim: 27648
kv_heads: 8
head_dim: 128
tied_head: false
rope_theta: 10000000.0
qk_norm: false
qkv_bias: true
shift: true
