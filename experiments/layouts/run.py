"""The same 1,000 steps on each layout of four CPU ranks, and in float8 beside bf16.

python experiments/layouts/run.py      about 30 CPU-minutes; run it again to continue
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from mdlm.tracking import read_metrics

HERE = Path(__file__).parent
RUN = """recipe=shakespeare
    model.dim=32 model.layers=2 model.heads=4 model.kv_heads=2 model.ff_dim=96 trainer.seq_len=64
    trainer.batch_size=16 trainer.log_every=1 trainer.eval_every=null trainer.eval_tokens=16384 trainer.prompts=[]
    save.every=100 hardware=cpu hardware.compile=false hub.repo_id=null"""
FP32, FOUR = "hardware.precision=fp32", "hardware.precision=fp32 hardware.processes=4"
LAYOUTS = {
    "one process": FP32,
    "one process, two passes": f"{FP32} hardware.micro_batch_size=8",  # differs by rounding alone
    "shard 4": FOUR,
    "shard 2 × tensor 2": f"{FOUR} hardware.mesh.tensor=2",
    "shard 2 × context 2": f"{FOUR} hardware.mesh.context=2",
    "pipeline 2 × shard 2": f"{FOUR} hardware.mesh.pipeline=2 hardware.micro_batch_size=4",
    "context 2 × tensor 2": f"{FOUR} hardware.mesh.context=2 hardware.mesh.tensor=2",
    "pipeline 2 × tensor 2": f"{FOUR} hardware.mesh.pipeline=2 hardware.mesh.tensor=2 hardware.micro_batch_size=8",
}
PRECISIONS = {
    "bf16": "hardware.precision=bf16",
    "float8": "hardware.precision=float8 hardware.float8.emulate=true",
}
OTHER_SEED = {"one process, another seed": f"{FP32} seed=1"}


def trained(folder: Path, keys: str, steps: int) -> list[dict]:
    if not (folder / "model" / "config.json").exists():
        line = [*RUN.split(), *keys.split(), f"trainer.steps={steps}", f"run_dir={folder}"]
        subprocess.run([sys.executable, "-m", "mdlm.train", *line], check=True)
    return read_metrics(folder)


def plot(losses: dict[str, np.ndarray], file: Path) -> None:
    figure = Figure(figsize=(11, 7), layout="constrained")
    axes = figure.subplots(2, 2, sharex=True)
    for (curves, gaps), names, title in zip(
        axes.T, (LAYOUTS, PRECISIONS), ("Layouts", "Precisions"), strict=True
    ):
        reference = next(iter(names))
        for number, name in enumerate(names):
            steps, colour = np.arange(1, len(losses[name]) + 1), f"C{number}"
            smooth = np.convolve(losses[name], np.ones(25) / 25, "valid")
            curves.plot(
                steps[24:], smooth, color=colour, label=name, linewidth=4 - 3.2 * number / (len(names) - 1)
            )
            if name != reference:
                gap = np.maximum.accumulate(abs(losses[name] - losses[reference]))
                gaps.semilogy(steps, np.maximum(gap, 1e-8), color=colour)
        curves.set(title=title, ylabel="train/loss, mean of 25 steps", ylim=(None, 4))
        gaps.set(xlabel="step", ylabel=f"largest difference from {reference} so far")
        curves.legend()
    figure.savefig(file, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--runs", type=Path, default=Path("runs/layouts"))
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--output", type=Path, default=HERE)
    options = parser.parse_args()
    runs = {
        name: trained(
            options.runs / name.replace(" × ", "-").replace(",", "").replace(" ", "_"), keys, options.steps
        )
        for name, keys in (LAYOUTS | PRECISIONS | OTHER_SEED).items()
    }
    losses = {name: np.array([record["train/loss"] for record in records]) for name, records in runs.items()}
    results = {}
    for name, records in runs.items():
        reference = "bf16" if name == "float8" else "one process"
        gap = abs(losses[name] - losses[reference])
        results[name] = {
            "against": reference,
            "largest difference, first 100 steps": gap[:100].max(),
            "largest difference": gap.max(),
            "val/nelbo": records[-1]["val/nelbo"],
        }
        print(f"{name:28}{gap[:100].max():10.1e}{gap.max():10.1e}{records[-1]['val/nelbo']:10.5f}")
    (options.output / "results.json").write_text(json.dumps(results, indent=2, ensure_ascii=False) + "\n")
    plot(losses, options.output / "curves.png")


if __name__ == "__main__":
    main()
