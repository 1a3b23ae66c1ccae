# 106M parameters in the layers: SmolLM2-135M's architecture. init_from=HuggingFaceTB/SmolLM2-135M brings the
# same with its weights and tokenizer.
_target_: mdlm.models.Transformer
dim: 576
layers: 30
heads: 9
ff_dim: 1536
kv_heads: 3
head_dim: 64
tied_head: true
rope_theta: 100000.0
rope_scaling: null  # or {kind: linear, llama3 or yarn, factor: ...}; see docs/pretrained.md
norm_eps: 1.0e-5
qk_norm: false
qkv_bias: false
out_bias: false
mlp_bias: false
shift: false  # read token i from output i - 1; init_from turns it on for autoregressive weights
embedding_std: 0.02  # at the start
init_scale: 1.0  # of the hidden matrices at the start
