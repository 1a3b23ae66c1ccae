# @package model
# Every key of the default network. Each option of `model` sets its size, and what it does differently.
_target_: mdlm.models.Transformer
dim: ???
layers: ???
heads: ???
ff_dim: ???  # the MLP's hidden width
kv_heads: null  # fewer than heads gives grouped-query attention
head_dim: null  # null: dim / heads
tied_head: true
mlp: swiglu  # or without a gate: gelu, gelu_tanh (GPT-2's) or relu

rope_theta: 10000.0  # null: no RoPE
rope_scaling: null  # or {kind: linear, llama3 or yarn, factor: ...}; see docs/method.md
learned_positions: null  # the length of a table of position embeddings; no row may be longer

norm: rms  # or layer; before attention, the MLP and the head
norm_gain: true
norm_bias: false
norm_eps: 1.0e-6
qk_norm: true  # RMSNorm on each head's queries and keys

qkv_bias: false
out_bias: false  # on attention's output
mlp_bias: false
shift: false  # read token i from output i - 1; init_from turns it on for autoregressive weights
embedding_std: 0.02  # at the start
init_scale: 1.0  # of the hidden matrices at the start
