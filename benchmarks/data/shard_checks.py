"""The CPU time that checksums and the search for validation text take: python benchmarks/data/shard_checks.py

It writes 1 GB of shards to the temporary folder, and reads them from the page cache on one thread.
"""

import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

from mdlm.data import Constant, Files, SequenceStream
from mdlm.data.documents import Tokens
from mdlm.data.manifest import ShardEntry
from mdlm.data.tokenise import ShardWriter

SHARDS, SHARD_TOKENS = 50, 10_000_000
VOCAB_SIZE, SEQ_LEN, BATCH_SIZE, STEPS = 49_152, 2048, 512, 8


def write_shards(folder: Path) -> None:
    random = np.random.default_rng(0)
    for number in range(SHARDS):
        writer = ShardWriter(folder, ShardEntry(path=f"{number:05}.ds", chat=False), "uint16")
        writer.add(Tokens(random.integers(VOCAB_SIZE, size=SHARD_TOKENS, dtype="u2")))
        writer.finish("none")


def timed(files: Files) -> tuple[float, float]:
    """Return the seconds to the first batch, and the tokens a second after it."""
    start = time.process_time()
    stream = SequenceStream(
        files.open(), Constant(), seed=0, steps=STEPS + 1, batch_size=BATCH_SIZE, seq_len=SEQ_LEN
    )
    stream.rows(1, range(BATCH_SIZE))
    started = time.process_time()
    for step in range(2, STEPS + 2):
        stream.rows(step, range(BATCH_SIZE))
    return started - start, STEPS * BATCH_SIZE * SEQ_LEN / (time.process_time() - started)


def report(label: str, folder: Path, **keys: object) -> None:
    timings = [timed(Files(str(folder), vocab_size=VOCAB_SIZE, **keys)) for _ in range(3)]
    seconds, rate = map(statistics.median, zip(*timings, strict=True))
    print(f"| {label} | {seconds:.2f} s | {rate / 1e6:.0f}M |")


def main() -> None:
    print("| Checks | To the first batch | Tokens a second |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        write_shards(folder := Path(scratch))
        report("Both, with 100M tokens of validation files", folder, sources={"validation": "0000?.ds"})
        report("Both, with 4M tokens held out", folder)
        report("Checksums alone", folder, allow_overlap=True)
        for checksums in folder.glob("*.checksums"):
            checksums.unlink()
        report("Neither", folder, allow_overlap=True)


if __name__ == "__main__":
    main()
