seed: 0
run_dir: run
name: null
group: null
tags: []
init_from: null
resume_from: null
resume_optimizer: true
start_step: null
allow_changes: false
dry_run: false
planned_mfu: 0.4
optimizer:
  _partial_: true
  _target_: mdlm.optim.MuonAdamW
  lr: 0.002
  weight_decay: 0.01
  betas:
  - 0.9
  - 0.95
  eps: 1.0e-08
  momentum: 0.95
  nesterov: true
  ns_steps: 5
  coefficients: jordan
  scaling: match_adamw
  adamw_lr_scale: 1.0
  decay_embedding: true
  cautious: false
trainer:
  steps: 2
  epochs: null
  batch_size: 4
  seq_len: 32
  grad_clip: 1.0
  ema_decay: null
  max_skipped_steps: 20
  max_hours: null
  log_every: 1
  eval_every: 500
  eval_tokens: 64
  eval_draws: 1
  sample_every: null
  sample_length: 128
  prompts: []
  samples_per_class: 4
save:
  every: 1000
  keep: 2
  best: true
  dir: null
  background: true
  dtype: float32
hub:
  repo_id: null
  private: true
  squash: false
model:
  _target_: mdlm.models.LocalTransformer
  dim: 8
  layers: 3
  heads: 2
  ff_dim: 8
  attention_every: 2
  convolution_reach: 2
  norm_eps: 1.0e-06
  rope_theta: 100.0
  embedding_std: 0.08
  init_scale: 0.3
lr_schedule:
  _target_: mdlm.optim.Constant
  warmup_steps: 2
objective:
  _target_: mdlm.diffusion.MaskedDiffusion
  schedule:
    _target_: mdlm.diffusion.Cosine
  time_sampling:
    _target_: mdlm.diffusion.Stratified
  weighting:
    _target_: mdlm.diffusion.Elbo
  complementary: false
  min_rate: 0.001
masking:
  _target_: mdlm.diffusion.Cosine
time_sampling:
  _target_: mdlm.diffusion.Stratified
weighting:
  _target_: mdlm.diffusion.Elbo
tweaks: {}
data:
  _target_: mdlm.data.Files
  path: bundled:tinyshakespeare
  val_path: null
  val_fraction: 0.1
  tokenizer: null
  vocab_size: null
  mask_id: null
  dtype: null
  text_field: null
  separator: null
  sources: null
  weights: null
  isolate_documents: false
  document_rows: false
  random_shift: false
  answer_tail: 64
  vary_tail: true
  pack_conversations: false
  stage_dir: null
curriculum:
  _target_: mdlm.data.Constant
hardware:
  _target_: mdlm.parallel.hardware.Hardware
  device: cpu
  processes: auto
  nodes: 1
  mesh:
    _target_: mdlm.parallel.mesh.Mesh
    replicate: 1
    shard: -1
    tensor: 1
    context: 1
    pipeline: 1
  precision: fp32
  compile: auto
  micro_batch_size: auto
  activation_checkpoint: auto
  loss: auto
  attention: auto
  sdpa: auto
  cuda_graphs: auto
  defer_reduction: auto
  async_tensor: false
  float8:
    _target_: mdlm.parallel.float8.Float8
    skip: []
    all_gather: false
    emulate: false
  deterministic: false
  accelerator: null
sampler:
  _target_: mdlm.sampling.Sampler
  block_size: null
  temperature: 1.0
  top_k: null
  top_p: 1.0
  guidance: 0.0
  eos_last: false
  stop_at_eos: true
  order:
    _target_: mdlm.sampling.Random
  cache:
    _target_: mdlm.sampling.ExactCache
  pace:
    _target_: mdlm.sampling.Even
    steps: null
tracker: {}
diagnostics: {}
