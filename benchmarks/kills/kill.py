"""Kills a run with SIGKILL at random moments, restarts it each time, and compares it with an unbroken one.

python benchmarks/kills/kill.py --processes 2 --kills 30
"""

import argparse
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from mdlm.checkpoint.folders import UNFINISHED
from mdlm.core.metrics import read_metrics

KEYS = """recipe=shakespeare
    model.dim=32 model.layers=2 model.heads=2 model.ff_dim=64 trainer.seq_len=32 trainer.batch_size=6
    trainer.log_every=1 trainer.eval_every=7 trainer.eval_tokens=256 trainer.prompts=[] trainer.ema_decay=0.9
    lr_schedule.warmup_steps=3 curriculum=slm388 save.every=2 hardware=cpu hub.repo_id=null"""


def start(run_dir: Path, processes: int, steps: int) -> psutil.Popen:
    keys = [*KEYS.split(), f"run_dir={run_dir}", f"hardware.processes={processes}", f"trainer.steps={steps}"]
    return psutil.Popen(
        [sys.executable, "-m", "mdlm.train", *keys], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
    )


def finish(process: psutil.Popen) -> None:
    errors = process.communicate()[1]
    assert process.returncode == 0, errors.decode()


def kill_once(process: psutil.Popen, run_dir: Path, chance: random.Random) -> bool:
    """Let the run get a few steps further, then kill it. Return whether that interrupted a save or a deletion."""
    target = len(read_metrics(run_dir)) + chance.randint(1, 4)
    while len(read_metrics(run_dir)) < target:
        assert process.poll() is None, (
            f"the run ended before it could be killed: {process.stderr.read().decode()}"
        )
        time.sleep(0.002)
    time.sleep(chance.uniform(0, 0.03))
    ranks = process.children(recursive=True)
    process.kill()  # the parent alone: its ranks must follow by themselves
    process.communicate(timeout=10)  # returns once no process holds the pipe
    psutil.wait_procs(ranks, timeout=0.5)  # a dying process closes its files first
    assert all(not rank.is_running() or rank.status() == psutil.STATUS_ZOMBIE for rank in ranks)
    return any(run_dir.glob(f"checkpoints/*/{UNFINISHED}"))


def compare(folder: Path, processes: int, kills: int, seed: int = 0) -> int:
    """Raise unless both runs end the same. Return how many kills landed inside a save."""
    steps = 8 * kills + 10
    chance = random.Random(seed)
    unbroken = folder / "unbroken"
    killed = folder / "killed"
    runs = (unbroken, killed)
    finish(start(unbroken, processes, steps))
    torn = sum(kill_once(start(killed, processes, steps), killed, chance) for _ in range(kills))
    finish(start(killed, processes, steps))
    weights = [(run / "model" / "model.safetensors").read_bytes() for run in runs]
    assert weights[0] == weights[1], "the weights differ"
    logs = [
        [{k: v for k, v in line.items() if "perf/" not in k} for line in read_metrics(run)] for run in runs
    ]
    assert logs[0] == logs[1] and len(logs[0]) == steps, "metrics.jsonl differs"
    return torn


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--kills", type=int, default=30)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        torn = compare(Path(scratch), options.processes, options.kills)
    print(
        f"{options.kills} kills on {options.processes} rank(s), {torn} inside a save: same weights, same metrics"
    )
