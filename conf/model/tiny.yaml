# 0.33M parameters in the layers: for a laptop. The last three keys are tuned for short runs on bytes.
defaults: [shared/transformer, _self_]

dim: 96
layers: 3
heads: 4
ff_dim: 256
rope_theta: 100.0  # tells near positions apart; raise it for rows of more than about 500 tokens
embedding_std: 0.08
init_scale: 0.3
