"""What the studies share: their sizes, and sweeps that fill one folder. Starting a study again continues it."""

import argparse
import math
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from mdlm.reports import Run, compare, find_runs, write_report

SEEDS = "seed=0,1,2"
_PUBLISHED = ("results.csv", "final.png", "learning_rate.png")
_FINAL = {"finished", "diverged"}


@dataclass(frozen=True)
class Size:
    keys: str
    width: int  # of the recipe's model
    batch_size: int
    rate: float  # where the search for a learning rate starts


SIZES = {
    "cpu": Size(
        "recipe=shakespeare hardware=cpu hardware.precision=fp32 hardware.compile=true trainer.steps=400 "
        "trainer.eval_every=100 trainer.eval_tokens=32768 save.best=false",
        width=96,
        batch_size=16,
        rate=0.01,
    ),
    "gpu": Size(
        "recipe=slm388 curriculum=constant hardware=h100 trainer.steps=8000 trainer.seq_len=1024 "
        "trainer.eval_every=1000 lr_schedule.warmup_steps=300",
        width=512,
        batch_size=128,
        rate=0.002,
    ),
}
# Named, so that the studies mean the same whatever the recipes' defaults become.
_BASELINE = "optimizer=muon_adamw masking=linear time_sampling=stratified weighting=elbo trainer.prompts=[]"


class Study:
    def __init__(self, launcher: str, description: str | None) -> None:
        parser = argparse.ArgumentParser(description=description)
        parser.add_argument("size", choices=SIZES)
        parser.add_argument(
            "keys", nargs="*", help="more of train's keys, such as dry_run=true or a launcher"
        )
        options = parser.parse_args()
        self.home = Path(launcher).parent
        self.size = SIZES[options.size]
        self.more = options.keys
        self.folder = Path("multirun", f"{self.home.name}_{options.size}")
        self.is_dry = "dry_run=true" in self.more
        self.is_published = options.size == "cpu"

    def keys(self, arm: str) -> list[str]:
        shape = f"trainer.batch_size={self.size.batch_size} optimizer.lr={self.size.rate}"
        words = [*f"{_BASELINE} {self.size.keys} {shape} {arm}".split(), *self.more]
        return list({word.partition("=")[0]: word for word in words}.values())

    def sweep(self, arm: str) -> None:
        keys = self.keys(f"{arm} {'seed=0' if self.is_dry else SEEDS}")
        places = [f"run_dir={self.folder}", "hub.repo_id=null"]
        status = subprocess.run([sys.executable, "-m", "mdlm.train", "-m", *places, *keys]).returncode
        # A run that diverges is a result. Any other failure ends the study.
        if status and (self.is_dry or {run.status for run in find_runs(self.folder)} - _FINAL):
            sys.exit(status)

    def tune(self, arm: str, start: float) -> float:
        """Return the best learning rate on a grid of doublings, which grows until the best is inside it."""
        rates = [start / 2, start, start * 2]
        while True:
            self.sweep(f"{arm} optimizer.lr={','.join(map(str, rates))}")
            if self.is_dry:
                return start
            runs = {rate: self.runs_of(f"{arm} optimizer.lr={rate}") for rate in rates}
            best = min(
                rates, key=lambda rate: fmean(run.final("val/nelbo") or math.inf for run in runs[rate])
            )
            if rates[0] < best < rates[-1]:
                return best
            rates = sorted([*rates, best / 2 if best == rates[0] else best * 2])

    def report(self) -> None:
        """Write the report beside the runs, and copy its table and plots into the study's folder."""
        if self.is_dry:
            return
        files = write_report(compare(find_runs(self.folder)), self.folder / "report")
        for file in files:
            if self.is_published and file.name in _PUBLISHED:
                shutil.copy(file, self.home)

    def runs_of(self, arm: str) -> list[Run]:
        """Return the runs that have the arm's settings, and were started with no other."""
        wanted = dict(word.split("=") for word in f"{_BASELINE} {arm}".split())
        named = {"seed", "run_dir", *(word.partition("=")[0] for word in self.keys(arm))}
        return [
            run
            for run in find_runs(self.folder)
            if set(run.typed) <= named and all(run.setting(key) == value for key, value in wanted.items())
        ]
