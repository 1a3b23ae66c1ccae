_target_: mdlm.data.Files
path: bundled:tinyshakespeare  # a file, folder or glob of text, chat or token shards, or hf://datasets/OWNER/NAME
val_path: null  # the same for validation; null: the validation files under path, or else a held-out split
tokenizer: null  # bytes, a Hub id or a path; null: the prepared shards', else the starting model's, else bytes
vocab_size: null  # null: the tokenizer's; for token shards the size alone is enough
mask_id: null  # null: one past the last token
