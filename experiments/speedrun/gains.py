"""Confirm each change on a larger corpus and model: python -m experiments.speedrun.gains corpora/books.jsonl

Each arm adds to the one before it. Starting again continues the study.
"""

import argparse
import csv
import math
from pathlib import Path

from experiments import runs

FOLDER = Path("multirun/gains")
HELD_OUT = 40  # passages
SEEDS = (0, 1)
COMMON = f"""data.path={FOLDER}/train.jsonl data.val_path={FOLDER}/val.jsonl model.dim=192 trainer.seq_len=128
    trainer.batch_size=16 trainer.steps=400 trainer.eval_every=null trainer.eval_draws=2 trainer.prompts=[]
    save.every=null hardware=cpu hardware.precision=fp32 hardware.compile=true
    time_sampling=stratified optimizer.spelling_lr_scale=0 optimizer.adamw_lr_scale=1"""
CHANGES = {
    "start": "data.tokenizer=bpe data.vocab_size=4096",
    "bell": "time_sampling=bell",
    "spelling": "optimizer.spelling_lr_scale=0.5",
    "embedding_lr": "optimizer.adamw_lr_scale=2",
    "vocabulary": "data.vocab_size=16384 trainer.steps=260",  # the same arithmetic
}


def write_inputs(corpus: Path) -> None:
    """Hold the same text out for every tokenizer."""
    FOLDER.mkdir(parents=True, exist_ok=True)
    lines = corpus.read_text().splitlines(keepends=True)
    (FOLDER / "train.jsonl").write_text("".join(lines[:-HELD_OUT]))
    (FOLDER / "val.jsonl").write_text("".join(lines[-HELD_OUT:]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument(
        "--seeds", nargs="*", type=int, default=SEEDS, help="so that two commands can share the work"
    )
    options = parser.parse_args()
    if not (FOLDER / "val.jsonl").exists():
        write_inputs(options.corpus)
    rows = [["change", "seed", "nats_per_byte"]]
    keys: dict[str, str] = {}
    for name, change in CHANGES.items():
        keys |= dict(word.split("=") for word in f"{'' if keys else COMMON} {change}".split())
        for seed in options.seeds:
            words = " ".join(f"{key}={value}" for key, value in keys.items())
            last = runs.train(FOLDER / f"{name}_{seed}", f"{words} seed={seed}")[-1]
            rows.append([name, seed, f"{last['val/bits_per_byte'] * math.log(2):.4f}"])
    if tuple(options.seeds) == SEEDS:
        with Path(__file__).with_name("gains.csv").open("w", newline="") as table:
            csv.writer(table, lineterminator="\n").writerows(rows)


if __name__ == "__main__":
    main()
