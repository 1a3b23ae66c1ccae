# 19M parameters in the layers.
_target_: mdlm.models.Transformer
dim: 512
layers: 6
heads: 8
ff_dim: 1408
kv_heads: null  # fewer than heads gives grouped-query attention
tied_head: true
rope_theta: 10000.0
norm_eps: 1.0e-6
embedding_std: 0.02  # at the start
init_scale: 1.0  # of the hidden matrices at the start
