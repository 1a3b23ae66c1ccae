"""The CPU time and memory of `prepare`, beside the bare tokenizer's: python benchmarks/data/prepare.py [--mb 20 200]

The bare tokenizer is the library's fastest call, on texts that are in memory already, with its results thrown away.
"""

import argparse
import csv
import json
import multiprocessing
import resource
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import tokenizers

import mdlm
from mdlm.data import load_tokenizer
from mdlm.data.prepare import prepare

TOKENIZER = "openai-community/gpt2"
RECORD_CHARACTERS = 2000


def texts_of(megabytes: int) -> Iterator[str]:
    play = (Path(mdlm.__file__).parent / "assets/tinyshakespeare.txt").read_text()
    for number in range(megabytes * 10**6 // RECORD_CHARACTERS):
        start = number * RECORD_CHARACTERS % (len(play) - RECORD_CHARACTERS)
        yield play[start : start + RECORD_CHARACTERS]


def write(path: Path, megabytes: int) -> None:
    if path.suffix == ".parquet":
        import pyarrow
        from pyarrow import parquet

        parquet.write_table(pyarrow.table({"text": list(texts_of(megabytes))}), path, row_group_size=10_000)
        return
    with path.open("w", newline="") as file:
        if path.suffix == ".csv":
            csv.writer(file).writerows([text] for text in ["text", *texts_of(megabytes)])
        elif path.suffix == ".jsonl":
            file.writelines(json.dumps({"text": text}) + "\n" for text in texts_of(megabytes))
        else:
            file.writelines(texts_of(megabytes))


def bare_seconds(tokenizer: Path, megabytes: int) -> float:
    texts = list(texts_of(megabytes))
    start = time.process_time()
    backend = tokenizers.Tokenizer.from_file(str(tokenizer / "tokenizer.json"))
    for first in range(0, len(texts), 1000):
        backend.encode_batch_fast(texts[first : first + 1000], add_special_tokens=False)
    return time.process_time() - start


def prepared(tokenizer: Path, path: Path) -> tuple[float, int, float]:
    """Return the CPU seconds, the tokens, and the process's peak memory in megabytes."""
    start = time.process_time()
    tokens = prepare(str(path), f"{path}.shards", str(tokenizer)).tokens
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
    return time.process_time() - start, tokens, peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mb", nargs="+", type=int, default=[20, 200])
    parser.add_argument("--formats", nargs="+", default=["jsonl", "txt", "csv", "parquet"])
    options = parser.parse_args()
    print("| Input | Tokens a CPU second | Of the bare tokenizer | Peak memory |\n|---|---|---|---|")
    # A forked child starts its own peak of memory afresh, and a spawned one inherits ours.
    with multiprocessing.get_context("forkserver").Pool(1, maxtasksperchild=1) as pool:
        for megabytes in options.mb:
            with tempfile.TemporaryDirectory() as scratch:
                load_tokenizer(TOKENIZER).save(tokenizer := Path(scratch, "tokenizer"))
                for suffix in options.formats:
                    write(path := Path(scratch, f"text.{suffix}"), megabytes)
                    # Right beside each other, since a shared machine's speed drifts.
                    bare = pool.apply(bare_seconds, (tokenizer, megabytes))
                    seconds, tokens, peak = pool.apply(prepared, (tokenizer, path))
                    rate = tokens / seconds / 1e6
                    print(
                        f"| {megabytes} MB of .{suffix} | {rate:.2f}M | {bare / seconds:.0%} | {peak:.0f} MB |"
                    )


if __name__ == "__main__":
    main()
