# 0.8M parameters in the layers: for a laptop.
_target_: mdlm.models.Transformer
dim: 128
layers: 4
heads: 4
ff_dim: 352
kv_heads: null  # fewer than heads gives grouped-query attention
tied_head: true
rope_theta: 10000.0
norm_eps: 1.0e-6
