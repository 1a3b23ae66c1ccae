# The decoders that mdlm maps onto its own network, by model_type. README.md explains the fields.
# N stands for a layer's number. Several of their modules are fused into one of ours, in the order given.

llama:
  attention: causal
  prefix: model.
  modules:
    embedding: [model.embed_tokens]
    layers.N.attention_norm: [model.layers.N.input_layernorm]
    layers.N.attention.qkv:
      [model.layers.N.self_attn.q_proj, model.layers.N.self_attn.k_proj, model.layers.N.self_attn.v_proj]
    layers.N.attention.query_norm: [model.layers.N.self_attn.q_norm]
    layers.N.attention.key_norm: [model.layers.N.self_attn.k_norm]
    layers.N.attention.out: [model.layers.N.self_attn.o_proj]
    layers.N.mlp_norm: [model.layers.N.post_attention_layernorm]
    layers.N.mlp.gate_up: [model.layers.N.mlp.gate_proj, model.layers.N.mlp.up_proj]
    layers.N.mlp.down: [model.layers.N.mlp.down_proj]
    norm: [model.norm]
    output: [lm_head]
  ignored: [rotary_emb.inv_freq]
  requires: {auto_map: [{}], is_causal: [true]}
  defaults: {max_position_embeddings: 2048}
  fixed: {attention_out_bias: null, use_sliding_window: false}
  model: {shift: true}

mistral:
  like: llama
  defaults: {num_key_value_heads: 8, max_position_embeddings: 131072}
  fixed: {attention_bias: false, attention_out_bias: false, mlp_bias: false, use_sliding_window: true}

qwen2:
  like: llama
  defaults: {num_key_value_heads: 32}
  fixed: {attention_bias: true, attention_out_bias: false, mlp_bias: false}

qwen3:
  like: llama
  defaults: {num_key_value_heads: 32, head_dim: 128}
  fixed: {attention_out_bias: null, mlp_bias: false}
  model: {shift: true, qk_norm: true}

seed_oss:
  like: llama
  defaults: {num_key_value_heads: 8, head_dim: 128, attention_bias: true, max_position_embeddings: 524288}
  fixed: {use_sliding_window: false}

gpt2:
  attention: causal
  prefix: transformer.
  modules:
    embedding: [transformer.wte]
    position_embedding: [transformer.wpe]
    layers.N.attention_norm: [transformer.h.N.ln_1]
    layers.N.attention.qkv: [transformer.h.N.attn.c_attn]
    layers.N.attention.out: [transformer.h.N.attn.c_proj]
    layers.N.mlp_norm: [transformer.h.N.ln_2]
    layers.N.mlp.up: [transformer.h.N.mlp.c_fc]
    layers.N.mlp.down: [transformer.h.N.mlp.c_proj]
    norm: [transformer.ln_f]
    output: [lm_head]
  transposed: true
  ignored: [.attn.bias, .attn.masked_bias]
  keys:
    hidden_size: n_embd
    intermediate_size: n_inner
    num_hidden_layers: n_layer
    num_attention_heads: n_head
    max_position_embeddings: n_positions
    rms_norm_eps: layer_norm_epsilon
  requires:
    auto_map: [{}]
    activation_function: [gelu_new, gelu_pytorch_tanh]
    scale_attn_weights: [true]
    scale_attn_by_inverse_layer_idx: [false]
  defaults: {tie_word_embeddings: true, max_position_embeddings: 1024, rms_norm_eps: 1.0e-5}
  fixed: {attention_bias: true, attention_out_bias: true, mlp_bias: true}
  model: {shift: true, norm: layer, norm_bias: true, mlp: gelu_tanh, rope_theta: null}

llada:
  attention: full
  prefix: model.transformer.
  modules:
    embedding: [model.transformer.wte]
    layers.N.attention_norm: [model.transformer.blocks.N.attn_norm]
    layers.N.attention.qkv:
      [model.transformer.blocks.N.q_proj, model.transformer.blocks.N.k_proj, model.transformer.blocks.N.v_proj]
    layers.N.attention.out: [model.transformer.blocks.N.attn_out]
    layers.N.mlp_norm: [model.transformer.blocks.N.ff_norm]
    layers.N.mlp.gate_up: [model.transformer.blocks.N.ff_proj, model.transformer.blocks.N.up_proj]
    layers.N.mlp.down: [model.transformer.blocks.N.ff_out]
    norm: [model.transformer.ln_f]
    output: [model.transformer.ff_out]
  keys:
    vocab_size: embedding_size
    hidden_size: d_model
    intermediate_size: mlp_hidden_size
    num_hidden_layers: n_layers
    num_attention_heads: n_heads
    num_key_value_heads: n_kv_heads
    max_position_embeddings: max_sequence_length
    tie_word_embeddings: weight_tying
    attention_bias: include_qkv_bias
  requires:
    block_type: [llama]
    block_group_size: [1]
    layer_norm_type: [rms]
    layer_norm_with_affine: [true]
    activation_type: [silu]
    rope: [true]
    alibi: [false]
    include_bias: [false]
    bias_for_layer_norm: [false]
    attention_layer_norm: [false]
    input_emb_norm: [false]
    scale_logits: [false]
    multi_query_attention: [false]
    clip_qkv: []
  defaults: {rms_norm_eps: 1.0e-5, max_position_embeddings: 4096}
  mask_token: <|mdm_mask|>
  mask_id: 126336

Dream:
  like: qwen2
  attention: full
  requires: {use_mrope: [false]}
  context: 2048  # as its authors say; the config keeps Qwen2's
  mask_token: <|mask|>
  mask_id: 151666

sdar:
  like: qwen3
  attention: blocks
  requires: {}
  model: {qk_norm: true}
  block_size: 4
  named_blocks: {-b8: 8, -b16: 16, -b32: 32, -b64: 64}
  mask_token: <|MASK|>
  mask_id: 151669

# dllm's models. Those with full attention and those with blocks have the same config, so only their names tell.
a2d-llama:
  like: llama
  <<: &a2d
    attention: either
    requires: {}
    named_blocks: {bd3lm: 32}
    mask_token: <|mask|>
  model: {}

a2d-qwen2:
  like: qwen2
  <<: *a2d
  model: {}

a2d-qwen3:
  like: qwen3
  <<: *a2d
  model: {qk_norm: true}

# kuleshov-group's models
mdlm:
  attention: full
  prefix: backbone.
  adaln: true
  modules:
    embedding: [backbone.vocab_embed]
    layers.N.attention_norm: [backbone.blocks.N.norm1]
    layers.N.attention.qkv: [backbone.blocks.N.attn_qkv]
    layers.N.attention.out: [backbone.blocks.N.attn_out]
    layers.N.mlp_norm: [backbone.blocks.N.norm2]
    layers.N.mlp.up: [backbone.blocks.N.mlp.0]
    layers.N.mlp.down: [backbone.blocks.N.mlp.2]
    norm: [backbone.output_layer.norm_final]
    output: [backbone.output_layer.linear]
  ignored: [rotary_emb.inv_freq, sampling_eps_min, sampling_eps_max]
  keys:
    hidden_size: hidden_dim
    num_hidden_layers: n_blocks
    num_attention_heads: n_heads
    max_position_embeddings: model_length
  requires: {time_conditioning: [false], causal: [false], adaln: [true]}
  fixed: {tie_word_embeddings: false, rms_norm_eps: 1.0e-5, mlp_bias: true}
  model: {norm: layer, norm_bias: true, mlp: gelu_tanh, output_bias: true}
  mask_id: -1
  tokenizers: {50258: openai-community/gpt2}

bd3lm:
  like: mdlm
  attention: blocks
