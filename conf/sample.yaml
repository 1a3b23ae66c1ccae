defaults:
  - command
  - sampler: default
  - _self_

checkpoint: ???  # a run folder, a checkpoint's folder, a model's folder or a Hub repo
trust_code: false  # let its config.json name classes from outside mdlm
tokenizer: null  # for a model that was trained on bare token shards
attention: null  # full, or a block size, for a model whose files do not say; null: as stored
device: auto  # cpu, cuda, cuda:1 or mps; auto: a GPU if there is one
precision: fp32  # of matrix products: fp32 or bf16

prompt: null  # the text to continue, taken as typed
prompt_file: null  # a prompt a line, or JSON records with a "prompt"
interactive: false  # read prompts from the terminal
chat: false  # prompts are a user's turns, put through the model's chat template
system: null  # the system turn of a chat
gap: null  # text that marks one missing token in a prompt, such as _

# For a model of images, in place of the keys above: see docs/images.md.
labels: null  # images: a class, a list of them, or none for the null label; null: every class, or none with image=
image: null  # images: a file to inpaint, where it is transparent or erased
erase: null  # images: [top,left,bottom,right] to draw anew, in the model's pixels
zoom: 4  # images: of the PNG and the GIF

length: null  # tokens after the prompt, or auto to grow until the text ends; null: auto for chat, none for gaps, else up to the trained length
truncate: false  # let a prompt that does not fit the context lose its start; false: refuse it
count: 1  # samples for each prompt or label
seed: 0  # a sample depends on it and on the sample's index alone
batch_size: null  # sequences in a forward pass; null: about 8,192 tokens

output: null  # JSON lines, or for images a PNG; null only prints
gif: null  # save the unmasking of the first text, or of all images
watch: true  # in a terminal, show the sample as it is unmasked
