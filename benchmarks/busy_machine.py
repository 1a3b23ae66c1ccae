"""Time a small run beside other work, with OpenMP's own waiting and with ours: python benchmarks/busy_machine.py"""

import os
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from mdlm.core.metrics import read_metrics

RUN = """hardware=cpu hardware.compile=false trainer.steps={steps} trainer.log_every=1 trainer.eval_tokens=256
    trainer.prompts=[] hub.repo_id=null"""
WAITING = {"ours": {}, "OpenMP's": {"GOMP_SPINCOUNT": "300000"}}


def tokens_per_second(variables: dict[str, str], steps: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "mdlm.train", *RUN.format(steps=steps).split(), f"run_dir={folder}"]
        subprocess.run(command, env=os.environ | variables, check=True, capture_output=True)
        return statistics.median(record["perf/tokens_per_s"] for record in read_metrics(Path(folder))[1:])


def main() -> None:
    for machine, busy_processes, steps in ("quiet", 0, 100), ("busy", os.cpu_count() or 1, 8):
        with ExitStack() as stack:
            for _ in range(busy_processes):
                stack.callback(subprocess.Popen([sys.executable, "-c", "while True: pass"]).kill)
            for name, variables in 2 * list(WAITING.items()):
                print(f"{machine}, {name}: {tokens_per_second(variables, steps):,.0f} tokens/s", flush=True)


if __name__ == "__main__":
    main()
