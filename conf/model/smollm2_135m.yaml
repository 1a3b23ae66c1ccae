# 106M parameters in the layers: SmolLM2-135M's architecture. init_from=HuggingFaceTB/SmolLM2-135M brings the
# same with its weights and tokenizer.
defaults: [shared/transformer, _self_]

dim: 576
layers: 30
heads: 9
ff_dim: 1536
kv_heads: 3
head_dim: 64
rope_theta: 100000.0
norm_eps: 1.0e-5
qk_norm: false
