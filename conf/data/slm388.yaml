# TorchDiff's corpus and domain weights.
defaults: [files, _self_]

path: hf://datasets/vovaRL/slm388-corpus
tokenizer: HuggingFaceTB/SmolLM2-135M
vocab_size: 49152
mask_id: 49151
weights:  # renormalised over the sources that are present
  fineweb-edu: 0.465
  dclm: 0.35
  finemath: 0.095
  cosmopedia: 0.06
  python-edu: 0.03
  general: 1.0
  sft: 0.0  # curriculum=slm388 brings it in
