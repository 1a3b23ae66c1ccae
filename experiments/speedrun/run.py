"""Time to val/nelbo 1.90 on Tiny Shakespeare's bytes, from the command's start and with a cold compile.

Run it on an idle machine. Finished runs are kept in results.json and are not repeated.
"""

import argparse
import itertools
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from matplotlib.figure import Figure

from mdlm.tracking import read_metrics

TARGET, SEEDS, THREADS = 1.90, (0, 1, 2), 2
HERE = Path(__file__).parent
ARMS = {
    "speedrun": "recipe=speedrun trainer.eval_every=null",
    # MDLM's published recipe: AdamW at a constant learning rate after warm-up, linear masking, and averaged weights.
    "baseline": """model=tiny optimizer=adamw optimizer.lr=1e-3 masking=linear lr_schedule=constant
        lr_schedule.warmup_steps=100 trainer.ema_decay=0.998 trainer.steps=40000 trainer.eval_every=500""",
}
COMMON = "hardware=cpu hub.repo_id=null trainer.prompts=[] save.every=null save.best=false"


def race(keys: str, seed: int, limit: float) -> dict:
    """The clock stops during validation, so that an arm does not pay for being watched."""
    with tempfile.TemporaryDirectory() as folder:
        run_dir, cache = Path(folder, "run"), str(Path(folder, "compiled"))
        line = [
            sys.executable,
            "-m",
            "mdlm.train",
            *f"{keys} {COMMON} seed={seed}".split(),
            f"run_dir={run_dir}",
        ]
        environment = os.environ | {"OMP_NUM_THREADS": str(THREADS), "TORCHINDUCTOR_CACHE_DIR": cache}
        started = time.monotonic()
        process = subprocess.Popen(line, env=environment, stdout=subprocess.DEVNULL)
        try:
            while not read_metrics(run_dir) and process.poll() is None:
                time.sleep(0.05)
            first_record = time.monotonic() - started
            while not _is_over(_curve(run_dir, first_record), limit) and process.poll() is None:
                time.sleep(2)
            if process.poll():
                sys.exit(f"{' '.join(line)} failed.")
        finally:
            process.kill()
            process.wait()
        curve = _curve(run_dir, first_record)
        return {"reached": _crossing(curve), "curve": curve}


def _curve(run_dir: Path, first_record: float) -> list[dict]:
    seconds = first_record
    curve = []
    for before, record in itertools.pairwise(read_metrics(run_dir)):
        seconds += (record["tokens"] - before["tokens"]) / record["perf/tokens_per_s"]
        if "val/nelbo" in record:
            curve.append(
                {
                    "seconds": round(seconds, 1),
                    "tokens": record["tokens"],
                    "nelbo": round(record["val/nelbo"], 5),
                }
            )
    return curve


def _crossing(curve: list[dict]) -> dict | None:
    return next((point for point in curve if point["nelbo"] <= TARGET), None)


def _is_over(curve: list[dict], limit: float) -> bool:
    return any(point["nelbo"] <= TARGET or point["seconds"] > limit for point in curve)


def plot(results: dict, path: Path) -> None:
    figure = Figure(figsize=(6.4, 3.6), layout="constrained")
    axes = figure.subplots()
    for index, (arm, runs) in enumerate(results.items()):
        for number, run in enumerate(runs.values()):
            minutes, bounds = zip(
                *((point["seconds"] / 60, point["nelbo"]) for point in run["curve"]), strict=True
            )
            axes.plot(minutes, bounds, ".-", color=f"C{index}", linewidth=1, label=None if number else arm)
    axes.axhline(TARGET, color="grey", linestyle=":")
    axes.set(xlabel="minutes on two cores", ylabel="val/nelbo, nats a byte", xlim=(0, None), ylim=(1.85, 2.4))
    axes.legend(frameon=False)
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arms", nargs="*", choices=ARMS, default=ARMS)
    parser.add_argument("--seeds", nargs="*", type=int, default=SEEDS)
    parser.add_argument(
        "--results", type=Path, default=HERE / "results.json", help="name another to start afresh"
    )
    parser.add_argument("--limit", type=float, default=math.inf, help="seconds after which a run is given up")
    options = parser.parse_args()
    results = json.loads(options.results.read_text()) if options.results.exists() else {}
    for seed in options.seeds:
        for arm in options.arms:
            if str(seed) not in results.setdefault(arm, {}):
                results[arm][str(seed)] = race(ARMS[arm], seed, options.limit)
                options.results.write_text(json.dumps(results) + "\n")
    for arm, runs in results.items():
        seconds = [run["reached"]["seconds"] if run["reached"] else math.inf for run in runs.values()]
        print(f"{arm:10}median {statistics.median(seconds):5.0f} s of {seconds}")
    plot(results, options.results.with_suffix(".png"))


if __name__ == "__main__":
    main()
