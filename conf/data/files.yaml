_target_: mdlm.data.Files
path: bundled:tinyshakespeare  # a file, folder or glob of text, chat or token shards, an archive, a Hub dataset as OWNER/NAME, or an address such as s3://BUCKET/FOLDER
val_path: null  # the same for validation; null: the validation files under path, or else a held-out split
val_fraction: 0.1  # the size of that split, from the end of each source; at most 4M tokens
config: null  # of a dataset whose card lists configs; null: its default
split: null  # the split to read; null: train, or for evaluate the held-out one
val_split: null  # the split to validate on, of val_path or else of path; null: the one that is named so
max_gb: null  # read only about this much, in whole files; null: all, or of a remote dataset as much as the run's length needs
allow_overlap: false  # true: also train on text that the validation data holds
tokenizer: null  # bpe, bytes, a Hub id or a path; null: the prepared shards', else the starting model's, else bpe (bytes under a named recipe)
vocab_size: null  # null: the tokenizer's, or for bpe one that suits the corpus; for token shards the size alone is enough
mask_id: null  # null: one past the last token
dtype: null  # of headerless shards: uint8, uint16, uint32, int32 or int64; null: told from the content
text_field: null  # the key of a record's text; null: a chat layout, or else text
columns: null  # {key: your column}, such as {prompt: query, completion: reply}
separator: null  # splits text files into documents, such as \n\n; null: a line that holds only <|endoftext|>
sources: null  # {name: glob}, in place of the names found in paths; validation and ignore are special
named_sources: [fineweb-edu, finemath, python-edu, cosmopedia, dclm]  # a path with one of these words belongs to that source
weights: null  # {name: weight}, each source's part of the sequences; null: in proportion to their tokens
isolate_documents: false  # attention stays within each document of a sequence
document_rows: false  # one document a sequence, with padding; a longer one goes on in the next
random_shift: false  # with document_rows, a random part of a training sequence's padding comes first
answer_tail: null  # the EOS padding that is scored after an answer, in tokens on average; null: half the answer's length, and 15 after a short one
vary_tail: true  # each answer has from none to twice as much; false: all have answer_tail, or 16
pack_conversations: null  # several whole conversations a sequence, which do not attend to each other; null: true for chat, but false under a named recipe other than sft, and for an encoder or learned positions
stage_dir: null  # a local folder to which each node copies the shards first
version: 2  # the rules by which files become tokens; a run that began under 0.1.0 keeps 1
