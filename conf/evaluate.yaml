defaults:
  - command
  - data: files
  - sampler: default
  - _self_

checkpoint: ???  # a run folder, a checkpoint's folder, a model's folder or a Hub repo
trust_code: false  # let its config.json name classes from outside mdlm
attention: null  # full, or a block size, for a model whose files do not say; null: as stored
device: auto  # cpu, cuda, cuda:1 or mps; auto: a GPU if there is one
precision: fp32  # of matrix products: fp32 or bf16
seed: 0  # of the maskings and the samples
batch_size: null  # sequences in a forward pass; null: about 8,192 tokens
output: null  # a JSON file for the result; null only prints

# The NELBO, over every token of data.path.
data:
  path: null  # the data to score; required
draws: 8  # maskings of each sequence
seq_len: null  # the sequence length; null: the length that the model was trained on

# In place of the NELBO: complete each prompt of data.path, and score that.
reward: null  # a function score(prompts, completions, **columns), as MODULE.FUNCTION
chat: auto  # put a prompt of plain text through the chat template; auto: if the model was trained on chat

# Generative perplexity and entropy, of samples and of as many passages of data.path.
samples: 0  # how many to draw for generative perplexity and entropy
length: null  # tokens in a sample; null: the length that the model was trained on, and with reward as task.length=auto
judge: openai-community/gpt2  # the autoregressive model that scores the samples: a Hub id or a folder
sampler:
  stop_at_eos: false  # entropy grows with length, so all samples keep the same one
