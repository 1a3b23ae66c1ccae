defaults:
  - command
  - sampler: default
  - _self_

checkpoint: ???  # a run folder, a checkpoint's folder, a model's folder or a Hub repo
trust_code: false  # let its config.json name classes from outside mdlm
tokenizer: null  # for a model that was trained on bare token shards
device: auto
precision: fp32  # or bf16

prompt: null  # taken as typed
prompt_file: null  # a prompt a line, or JSON records with a "prompt"
interactive: false  # read prompts from the terminal
chat: false  # prompts are a user's turns, put through the model's chat template
system: null  # the system turn of a chat
gap: null  # text that marks one missing token in a prompt, such as _

length: null  # tokens after the prompt; null fills the context, and adds none to a prompt with gaps
count: 1  # samples for each prompt
seed: 0
batch_size: null  # null: about 8,192 tokens a pass

output: null  # JSON lines; null only prints
gif: null  # save the first sample's unmasking
watch: true  # in a terminal, show the text as it is unmasked
