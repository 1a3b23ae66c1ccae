defaults:
  - command
  - data: files
  - sampler: default
  - _self_

checkpoint: ???  # a run folder, a checkpoint's folder, a model's folder or a Hub repo
trust_code: false  # let its config.json name classes from outside mdlm
device: auto
precision: fp32  # or bf16
seed: 0
batch_size: null  # rows a pass; null: about 8,192 tokens
output: null  # JSON; null only prints

# The bound, over every token of data.path.
data:
  path: null  # required
draws: 8  # maskings of each row
seq_len: null  # null: the model's context

# Generative perplexity and entropy, of samples and of as many passages of data.path.
samples: 0
length: null  # tokens in each; null: the model's context
judge: openai-community/gpt2
sampler:
  stop_at_eos: false  # entropy grows with length, so all samples keep the same one
