"""Tokenise text or chat into shards, on all cores. Training then needs only data.path=OUTPUT.

  mdlm prepare input=corpus/ output=shards/ tokenizer=bpe vocab_size=8192
  mdlm prepare 'input=crawl/*.jsonl.zst' output=shards/ tokenizer=openai-community/gpt2 text_field=content
  mdlm prepare input=chat.json output=sft/ tokenizer=HuggingFaceTB/SmolLM2-135M-Instruct

input         text, JSON, CSV, Parquet or Arrow: a file, folder, glob, archive, Hub dataset or s3:// address
output        a new or empty folder; after an interruption, the same command continues
tokenizer     bpe (trained on the input), bytes, a Hub id or a path
vocab_size    of tokenizer=bpe (default: one that suits the size of the input)
config        of a dataset whose card lists configs; split and val_split choose among its splits
max_gb        read only about this much of the input, in whole files
columns       your names for a record's keys, such as 'columns={prompt: query, completion: reply}'
text_field    the key of a record's text (default: a chat layout, or else text)
separator     splits text files into documents, such as '\\n\\n' (default: a line that holds only <|endoftext|>)
sources       which files make which source, such as 'sources={code: "*.py.txt", ignore: "tmp/*"}'
named_sources words that give a path its source, such as 'named_sources=[web, code]'
shard_tokens  tokens a shard (default: 100000000)
"""

import logging
import shlex

from mdlm.config.command import Config, run

log = logging.getLogger("mdlm.prepare")


def main(config: Config) -> None:
    from mdlm.config.instantiate import checked
    from mdlm.data.prepare import prepare

    log.info(prepare(**checked(prepare, config)).describe())
    log.info("Train on them with: mdlm train " + shlex.quote(f"data.path={config['output']}"))


if __name__ == "__main__":
    run(
        "prepare",
        main,
        __doc__,
        literal=["input", "output", "tokenizer", "text_field", "separator", "config", "split", "val_split"],
    )
