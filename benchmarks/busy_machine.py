"""Time the demo's step on a quiet and on a busy machine: python benchmarks/busy_machine.py

One run waits for its threads as mdlm does, and the others as OpenMP's variables say. They take turns, a second each,
so that a slow minute slows them alike. The machine is made busy with an endless loop for each core.
"""

import argparse
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from mdlm.core.metrics import read_metrics

RUN = "hardware=cpu hardware.compile=false trainer.log_every=1 trainer.eval_every=null hub.repo_id=null"
WAITING = ["mdlm", "GOMP_SPINCOUNT=300000", "OMP_WAIT_POLICY=PASSIVE"]  # the second is OpenMP's default


def start(waiting: str, stack: ExitStack) -> tuple[subprocess.Popen, Path]:
    """Return a run that has taken a few steps, and is paused."""
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    variables = dict([waiting.split("=")]) if "=" in waiting else {}
    command = [sys.executable, "-m", "mdlm.train", *RUN.split(), f"run_dir={folder}"]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = subprocess.Popen(command, env=os.environ | variables, **quiet)
    stack.callback(process.wait)
    stack.callback(process.kill)
    while len(read_metrics(folder)) < 3:
        if process.poll() is not None:
            sys.exit(f"{' '.join(command)} failed.")
        time.sleep(0.1)
    process.send_signal(signal.SIGSTOP)
    return process, folder


def take_turn(process: subprocess.Popen, folder: Path) -> list[float]:
    """Return the tokens a second of the whole steps in one turn."""
    first = len(read_metrics(folder)) + 1  # the step before it was paused
    process.send_signal(signal.SIGCONT)
    time.sleep(1)
    while len(records := read_metrics(folder)) <= first:
        time.sleep(0.2)
    process.send_signal(signal.SIGSTOP)
    return [record["perf/tokens_per_s"] for record in records[first:]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("waiting", nargs="*", default=WAITING)
    options = parser.parse_args()
    with ExitStack() as stack:
        runs = {waiting: start(waiting, stack) for waiting in options.waiting}
        for machine, loops, turns in ("quiet", 0, 8), ("busy", os.cpu_count() or 1, 2):
            for _ in range(loops):
                stack.callback(subprocess.Popen([sys.executable, "-c", "while True: pass"]).kill)
            speeds: dict[str, list[float]] = {waiting: [] for waiting in runs}
            for _ in range(turns):
                for waiting, run in runs.items():
                    speeds[waiting] += take_turn(*run)
            for waiting, found in speeds.items():
                print(f"{machine:7}{waiting:28}{statistics.median(found):8,.0f} tokens/s", flush=True)


if __name__ == "__main__":
    main()
