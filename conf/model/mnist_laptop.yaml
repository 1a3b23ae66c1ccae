# Attention over 785 positions is most of the work, so the model is narrow and has few heads.
defaults: [mnist, _self_]

dim: 64
layers: 3
heads: 2
ff_dim: 192
rope_theta: 20.0
rope_axes: 2
learned_positions: true
embedding_std: 0.08
init_scale: 0.3
