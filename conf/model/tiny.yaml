# 0.33M parameters in the layers: for a laptop. The last three keys are tuned for short runs on bytes.
_target_: mdlm.models.Transformer
dim: 96
layers: 3
heads: 4
ff_dim: 256
kv_heads: null  # fewer than heads gives grouped-query attention
tied_head: true
norm_eps: 1.0e-6
rope_theta: 100.0  # tells near positions apart; raise it for rows of more than about 500 tokens
embedding_std: 0.08  # at the start
init_scale: 0.3  # of the hidden matrices at the start
