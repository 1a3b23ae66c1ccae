"""Times the data layer: python benchmarks/data/stream.py [read] [start]

It writes about 0.6 GB of scratch files to the temporary folder. Each rate is the median of five timings.
"""

import argparse
import multiprocessing
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from mdlm.data import Constant, Files, SequenceStream

SEQ_LEN, VOCAB_SIZE = 2048, 49_152
RANDOM = np.random.default_rng(0)


def write_shards(folder: Path, shards: int, size: int, sources: int = 1, sparse: bool = False) -> Path:
    """`size` bytes in all. A sparse shard holds ids only at its start."""
    for number in range(shards):
        path = folder / f"source{number % sources}" / f"{number:04}.bin"
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            RANDOM.integers(VOCAB_SIZE, size=4096 if sparse else size // shards // 2, dtype="u2").tofile(file)
            file.truncate(size // shards)
    return folder


def open_stream(folder: Path, batch_size: int, sparse: bool = False) -> SequenceStream:
    corpus = Files(str(folder), vocab_size=VOCAB_SIZE, allow_overlap=sparse).open()  # zeros repeat
    return SequenceStream(
        corpus, Constant(), seed=0, steps=85_000, epochs=None, batch_size=batch_size, seq_len=SEQ_LEN
    )


def seconds(work: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


def millions_a_second(make_batch: Callable[[int], object], batch_size: int) -> float:
    steps = 4096 // batch_size

    def run(first: int) -> None:
        for step in range(first, first + steps):
            make_batch(step)

    return 4096 * SEQ_LEN / 1e6 / statistics.median(seconds(run, 1 + turn * steps) for turn in range(5))


def read(scratch: Path) -> None:
    """One thread, with the files in the page cache."""
    import torch

    from mdlm.config.command import compose
    from mdlm.config.instantiate import instantiate
    from mdlm.diffusion import Draw

    torch.set_num_threads(1)
    objective = instantiate(compose("train")["objective"], "objective")

    def rates(stream: SequenceStream, size: int) -> str:
        def noised(step: int) -> object:
            return objective.noise(
                stream.rows(step, range(size)), Draw(0, step, range(size), size), VOCAB_SIZE
            )

        rows = millions_a_second(lambda step: stream.rows(step, range(size)), size)
        return f"{rows:.0f}M | {millions_a_second(noised, size):.0f}M"

    print(
        "| Shards | Sources | Batch | Sequences, tokens/s | Noised batches, tokens/s |\n|---|---|---|---|---|"
    )
    for shards, sources in (1, 1), (1000, 5):
        folder = write_shards(scratch / str(shards), shards, 256_000_000, sources)
        for size in 8, 512:
            print(f"| {shards:,} | {sources} | {size} | {rates(open_stream(folder, size), size)} |")


def first_batch(folder: Path, step: int) -> tuple[float, float]:
    """Seconds and megabytes, in a process of its own."""

    def peak() -> float:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)

    before = peak()
    return seconds(lambda: open_stream(folder, 512, sparse=True).rows(step, range(512))), peak() - before


def start(scratch: Path) -> None:
    print("| Corpus | Shards | Sources | Step | Seconds | Added memory, MB |\n|---|---|---|---|---|---|")
    cases = [(size, shards, 1, 1) for shards in (1, 1000) for size in (1, 10, 1000)] + [(10, 1000, 5, 80_000)]
    # A forked child starts its own peak of memory afresh, and a spawned one inherits ours.
    with multiprocessing.get_context("forkserver").Pool(1, maxtasksperchild=1) as pool:
        for number, (size, shards, sources, step) in enumerate(cases):
            folder = write_shards(scratch / str(number), shards, size * 10**9, sources, sparse=True)
            took, memory = np.median([pool.apply(first_batch, (folder, step)) for _ in range(5)], axis=0)
            print(f"| {size:,} GB | {shards:,} | {sources} | {step:,} | {took:.2f} | {memory:.0f} |")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (read, start)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=[[], *parts], metavar="PART")
    for name in parser.parse_args().parts or parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[name](Path(scratch))
        print()
