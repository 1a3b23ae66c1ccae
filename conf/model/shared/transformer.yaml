# @package model
# Every key of the default network. Each option of `model` sets its size, and what it does differently.
_target_: mdlm.models.Transformer
dim: ???  # the width of the hidden states
layers: ???  # how many
heads: ???  # of attention
ff_dim: ???  # the MLP's hidden width
kv_heads: null  # fewer than heads gives grouped-query attention
head_dim: null  # null: dim / heads
tied_head: true  # the output matrix is the embedding
mlp: swiglu  # or without a gate: gelu, gelu_tanh (GPT-2's) or relu
convolution_reach: null  # a short convolution before every MLP reads this many tokens on each side; needs objective=mdlm
attention_every: 1  # one layer in this many has attention

rope_theta: auto  # RoPE's base; auto: suits the longest sequence length; null: no RoPE
rope_scaling: null  # or {kind: linear, llama3 or yarn, factor: ...}; see docs/method.md
learned_positions: null  # the length of a table of position embeddings; no sequence may be longer

norm: rms  # or layer; before attention, the MLP and the head
norm_gain: true  # a learned gain in each norm
norm_bias: false  # a learned bias in each norm
norm_eps: 1.0e-6  # added to each norm's divisor, under the root
qk_norm: true  # RMSNorm on each head's queries and keys

qkv_bias: false  # on queries, keys and values
out_bias: false  # on attention's output
mlp_bias: false  # on the MLP's projections
output_bias: false  # on the logits; needs tied_head=false
shift: false  # read token i from output i - 1; init_from turns it on for autoregressive weights
embedding_std: 0.02  # at the start
init_scale: 1.0  # of the hidden matrices at the start
neighbour_init: false  # with qkv_bias and RoPE, each head starts by attending to a near position
