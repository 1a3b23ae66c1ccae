# tiny, with short convolutions in place of most attention: for short runs on bytes. It takes objective=mdlm alone.
defaults: [shared/transformer, _self_]

dim: 80
layers: 4
heads: 2
ff_dim: 192
convolution_reach: 2
attention_every: 4
embedding_std: 0.08
init_scale: 0.3
