"""Find the best learning rate at several widths, batch sizes and run lengths. It trains what sweep.csv lacks.

python -m experiments.learning_rate.sweep corpora/books.jsonl
"""

import argparse
import csv
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

from mdlm.tracking import read_metrics

HOME = Path(__file__).parent
RUNS = Path("runs/learning_rate")
SEQ_LEN = 128
# Width, sequences in a batch, steps.
CELLS = [
    (64, 8, 1000),
    (64, 2, 1000),
    (128, 8, 1000),
    (64, 32, 1000),
    (64, 8, 4000),
    (256, 8, 600),
]
ADAMW_CELLS = [(192, 8, 1000)]  # its best learning rate falls steeply between the widths 128 and 256
# In short runs AdamW's loss has a flat shoulder above its best learning rate, which a narrow grid takes for the best.
LOW_END_MARGIN = {"muon_adamw": 0.0, "adamw": 0.05}
COMMON = """hardware=cpu hardware.precision=fp32 hardware.compile=true trainer.eval_every=null trainer.eval_draws=2
    trainer.log_every=100 trainer.prompts=[] save.every=500 save.keep=1
    data.tokenizer=bpe time_sampling=stratified optimizer.spelling_lr_scale=0 optimizer.adamw_lr_scale=1"""


Cell = tuple[int, int, int]  # width, tokens in a batch, steps


def read_sweep(optimizer: str) -> dict[Cell, dict[float, float]]:
    """Return the NELBO of each learning rate in each cell."""
    cells: dict[Cell, dict[float, float]] = defaultdict(dict)
    with (HOME / "sweep.csv").open() as file:
        for row in csv.DictReader(file):
            if row["optimizer"] == optimizer:
                cell = int(row["width"]), int(row["batch_tokens"]), int(row["steps"])
                cells[cell][float(row["lr"])] = float(row["nelbo"])
    return cells


def first_guess(optimizer: str, width: int) -> float:
    return 0.004 if optimizer == "muon_adamw" and width == 64 else 0.002 if width <= 128 else 0.0005


def final_nelbo(run_dir: Path, keys: list[str]) -> float:
    """Train a run, unless it has finished, and return its last validation NELBO."""
    if not (run_dir / "model").exists():
        command = [sys.executable, "-m", "mdlm.train", f"run_dir={run_dir}", *COMMON.split(), *keys]
        subprocess.run(command, check=True)
    return list(read_metrics(run_dir))[-1]["val/nelbo"]


def search(text: Path, optimizer: str, width: int, batch_size: int, steps: int) -> None:
    """Train on a grid of doubling learning rates, which grows until the best is inside it."""
    keys = [f"data.path={text}", "data.vocab_size=1024", f"optimizer={optimizer}", f"model.dim={width}"]
    keys += [f"trainer.seq_len={SEQ_LEN}", f"trainer.batch_size={batch_size}", f"trainer.steps={steps}"]
    cell = width, batch_size * SEQ_LEN, steps
    results = read_sweep(optimizer)[cell]
    while True:
        best = min(results, key=results.__getitem__, default=first_guess(optimizer, width))
        missing = [lr for lr in (best, best / 2, best * 2) if lr not in results]
        if not missing and results[min(results)] < results[best] + LOW_END_MARGIN[optimizer]:
            missing = [min(results) / 2]
        if not missing:
            return
        lr = missing[0]
        run_dir = RUNS / f"{optimizer}_{width}_{batch_size}_{steps}_{lr}"
        results[lr] = final_nelbo(run_dir, [*keys, f"optimizer.lr={lr}"])
        with (HOME / "sweep.csv").open("a") as file:
            print(optimizer, *cell, lr, f"{results[lr]:.4f}", sep=",", file=file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    text = parser.parse_args().text
    for width, batch_size, steps in CELLS:
        for optimizer in ("muon_adamw", "adamw"):
            search(text, optimizer, width, batch_size, steps)
    for cell in ADAMW_CELLS:
        search(text, "adamw", *cell)


if __name__ == "__main__":
    main()
