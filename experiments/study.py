"""What the Muon and masking studies share: their sizes, and sweeps into one folder. A second start continues."""

import argparse
import math
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mdlm.reports import Run, find_runs
from mdlm.sweeps.settings import text

Arm = dict[str, Any]  # train's keys and their values
SEEDS = (0, 1, 2)
LR = "optimizer.lr"
WARMUP = "lr_schedule.warmup_steps"
LEARNING_RATES = [{LR: 0.000125 * 2**doublings} for doublings in range(11)]


@dataclass(frozen=True)
class Size:
    keys: str
    widths: tuple[int, int]
    steps: tuple[int, int, int]  # the middle one is for the settings, which are tried on the narrow model
    batch_size: int
    lr: float  # where the search for a learning rate starts

    @property
    def lengths(self) -> list[int]:
        """The steps of the default's runs, between which other arms' losses are interpolated."""
        return [self.steps[0] // 2, *self.steps]


SIZES = {
    "cpu": Size(
        "data.path=corpora/english.jsonl data.vocab_size=2048 model.layers=3 trainer.seq_len=128 "
        "hardware=cpu hardware.precision=fp32 hardware.compile=false trainer.eval_tokens=65536",
        widths=(64, 128),
        steps=(500, 1000, 2000),
        batch_size=8,
        lr=0.004,
    ),
    "gpu": Size(
        "recipe=slm388 model=auto curriculum=constant hardware=h100 trainer.seq_len=1024",
        widths=(512, 1024),
        steps=(4000, 8000, 16000),
        batch_size=128,
        lr=0.002,
    ),
}
_QUIET = """trainer.prompts=[] trainer.eval_every=null trainer.eval_draws=1 trainer.log_every=100
    save.best=false save.keep=1"""
# Whatever an arm changes is named here, so that a run is known by its values, and keeps them when a default changes.
_SHARED = {
    "masking": "linear",
    "time_sampling": "bell",
    "weighting": "elbo",
    "objective.complementary": False,
    "model.init_scale": 0.3,
    "optimizer.betas": [0.9, 0.95],
    "optimizer.adamw_lr_scale": 2.0,
    "optimizer.weight_decay": 0.01,
}
ADAMW = {"optimizer": "adamw", **_SHARED}
MUON = {
    "optimizer": "muon_adamw",
    **_SHARED,
    "optimizer.momentum": 0.95,
    "optimizer.ns_steps": 5,
    "optimizer.coefficients": "jordan",
    "optimizer.scaling": "match_adamw",
    "optimizer.cautious": False,
}


class Study:
    def __init__(self, launcher: str, description: str | None) -> None:
        parser = argparse.ArgumentParser(description=description)
        parser.add_argument("size", choices=SIZES)
        parser.add_argument("keys", nargs="*", help="more of train's keys, such as dry_run=true")
        options = parser.parse_args()
        self.size = SIZES[options.size]
        self.more = options.keys
        self.folder = Path("multirun", f"studies_{options.size}")
        self.is_dry = "dry_run=true" in self.more
        is_published = options.size == "cpu"
        self.output = Path(launcher).parent if is_published else self.folder / Path(launcher).parent.name
        self.ended = self._read_ended()

    def shape(self, width: int, steps: int, warmup: float = 0.05) -> Arm:
        run = {
            "trainer.steps": steps,
            "trainer.batch_size": self.size.batch_size,
            WARMUP: round(warmup * steps),
        }
        return {"model.dim": width, **run}

    def keys(self, arm: Arm) -> list[str]:
        own = [f"{key}={text(value)}" for key, value in arm.items()]
        words = [*self.size.keys.split(), *_QUIET.split(), *own, *self.more]
        return list({word.partition("=")[0]: word for word in words}.values())

    def runs(self, arm: Arm, seeds: Sequence[int] = SEEDS) -> list[Run]:
        """Return the arm's run for each seed, after training those that have not ended."""
        if missing := [str(seed) for seed in seeds if self.is_dry or not self._find(arm, seed)]:
            places = [f"run_dir={self.folder}", "hub.repo_id=null", f"seed={','.join(missing)}"]
            status = subprocess.run(
                [sys.executable, "-m", "mdlm.train", "-m", *places, *self.keys(arm)]
            ).returncode
            self.ended = self._read_ended()
            if self.is_dry or not all(self._find(arm, seed) for seed in seeds):
                sys.exit(status)
        return [self._find(arm, seed)[0] for seed in seeds]

    def losses(self, arm: Arm, seeds: Sequence[int] = SEEDS) -> list[float]:
        """A run that diverges is a result, and infinitely bad."""
        return [run.final("val/nelbo") or math.inf for run in self.runs(arm, seeds)]

    def tune(self, arm: Arm, changes: Sequence[Arm] = LEARNING_RATES) -> Arm:
        """Start at the arm's own entry of `changes`, and move until neither neighbour lowers the first seed's loss."""
        index = [arm | change for change in changes].index(arm)

        def loss(place: int) -> float:
            return self.losses(arm | changes[place], SEEDS[:1])[0]

        for step in (1, -1):
            while 0 <= index + step < len(changes) and loss(index + step) < loss(index):
                index += step
        return arm | changes[index]

    def default(self, width: int, steps: int) -> Arm:
        """Return the default run at its best learning rate. Other lengths take that of the short or the long run."""
        short, _, long = self.size.steps
        start = {LR: self.size.lr * self.size.widths[0] / width}
        tuned = self.tune(MUON | self.shape(width, short if steps <= short else long) | start)
        return tuned | self.shape(width, steps)

    def _read_ended(self) -> list[Run]:
        runs = find_runs(self.folder) if any(self.folder.glob("*/arm.json")) else []
        return [run for run in runs if run.status in ("finished", "diverged")]

    def _find(self, arm: Arm, seed: int) -> list[Run]:
        wanted = arm | {"seed": seed}
        return [run for run in self.ended if all(run.setting(key) == text(wanted[key]) for key in wanted)]
