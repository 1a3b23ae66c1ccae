"""Reads run folders, and finds the keys in which they differ."""

import functools
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from mdlm.checkpoint import run_record
from mdlm.config import command
from mdlm.config.environment import FROM_ENV
from mdlm.config.stored import holds_run, read_config
from mdlm.core.metrics import METRICS, read_metrics
from mdlm.errors import UserError
from mdlm.sweeps import settings
from mdlm.sweeps.arm import FAILURES, RECORD, Arm


class Point(NamedTuple):
    tokens: float
    seconds: float  # in training steps; NaN if no speed was logged
    value: float


@dataclass(frozen=True)
class Run:
    folder: Path
    options: dict[str, str]  # of each group
    values: dict[str, str]  # of the config's dotted keys, as they would be typed
    typed: list[str]  # the keys and groups that its command named
    status: str  # finished, unfinished, diverged, failed or crashed
    records: list[dict[str, Any]]  # of metrics.jsonl, one a step

    @property
    def seed(self) -> str:
        return self.values.get("seed", "0")

    def setting(self, key: str) -> str | None:
        return self.options.get(key, self.values.get(key))

    def final(self, metric: str) -> float | None:
        """Return the metric's last value if the run has finished. An early value would pass for a bad result."""
        logged = [record[metric] for record in self.records if metric in record]
        return float(logged[-1]) if self.status == "finished" and logged and _is_finite(logged[-1]) else None

    def curve(self, metric: str) -> list[Point]:
        points = []
        tokens = seconds = 0.0
        for record in self.records:
            if _is_finite(record.get("tokens")):
                seconds += (record["tokens"] - tokens) / (record.get("perf/tokens_per_s") or math.nan)
                tokens = record["tokens"]
                if _is_finite(record.get(metric)):
                    points.append(Point(tokens, seconds, record[metric]))
        return points

    def tokens_to(self, metric: str, target: float, maximize: bool = False) -> float | None:
        """Return the tokens at which the metric first reaches `target`, interpolated between two measurements."""
        before = None
        for point in self.curve(metric):
            if point.value >= target if maximize else point.value <= target:
                if before is None:
                    return point.tokens
                share = (target - before.value) / (point.value - before.value)
                return before.tokens + share * (point.tokens - before.tokens)
            before = point
        return None


def find_runs(folder: str | Path) -> list[Run]:
    """Read all runs at any depth under `folder`."""
    root = Path(folder).expanduser()
    if not root.is_dir():
        raise UserError(f"sweep={folder} is not a folder. Name one that holds runs, as multirun/NAME does.")
    runs = [_read(found) for found in _run_folders(root, seen=set())]
    if not runs:
        raise UserError(f"sweep={folder} holds no run. Name a folder that mdlm train -m has filled.")
    return runs


def varied_keys(runs: Sequence[Run]) -> list[str]:
    """Return keys and groups that together tell the arms apart.

    What was typed comes first. Anything else counts only if it separates runs that are alike so far, so
    `optimizer=adamw` stands for all the keys that it changes, while an edited YAML file still shows.
    """
    groups = dict.fromkeys(group for run in runs for group in run.options)
    leaves = sorted(dict.fromkeys(key for run in runs for key in run.values), key=lambda key: key.count("."))
    candidates = [key for key in (*groups, *leaves) if not settings.is_under(key, ("seed", *settings.LABELS))]
    learning_keys = [key for key in candidates if settings.identifies_arm(key)]
    typed = {key for run in runs for key in run.typed}

    def count_distinct(*keys: str) -> int:
        return len({tuple(map(run.setting, keys)) for run in runs})

    varied = [key for key in learning_keys if key in typed]
    varied = [key for key in varied if len({run.setting(key) for run in runs} - {None}) > 1]
    for key in learning_keys:
        if count_distinct(*varied, key) > count_distinct(*varied):
            varied.append(key)
    # Keys such as `hardware` count only where they separate runs of one seed.
    for key in sorted(candidates, key=lambda key: key not in typed):
        if count_distinct(*varied, "seed", key) > count_distinct(*varied, "seed"):
            varied.append(key)
    return sorted(varied, key=candidates.index)


@functools.cache
def default_settings() -> dict[str, str]:
    values = settings.flat(command.compose("train"))
    return {key: settings.text(value) for key, value in values.items()} | _options_of_recipe(None)


def _run_folders(folder: Path, seen: set[Path]) -> Iterator[Path]:
    if folder.resolve() in seen or not os.access(folder, os.R_OK):
        return
    seen.add(folder.resolve())
    if holds_run(folder) or (folder / RECORD).exists():
        yield folder
        return
    for child in sorted(filter(Path.is_dir, folder.glob("[!.]*"))):
        yield from _run_folders(child, seen)


def _read(folder: Path) -> Run:
    arm = Arm.read(folder)
    config = read_config(folder) or (arm.config if arm else {})  # an arm may have failed before it started
    values = settings.flat(config)
    for key in config.get(FROM_ENV, []):  # a checkpoint's digest tells the values of one variable apart
        values[key] = run_record.setting(run_record.checkpoints_of(folder), key) or values.get(key)
    starts = run_record.RunRecord.read(folder).starts
    last_start = starts[-1] if starts else {}
    overrides = arm.overrides if arm else last_start.get("command", [])
    typed = {key.lstrip("+~"): value for key, _, value in (word.partition("=") for word in overrides)}
    if arm:
        options = arm.choices
    else:
        defaults = _options_of_recipe(typed.get("recipe"))
        groups = [key for key in typed if key in defaults or isinstance(config.get(key), dict)]
        options = defaults | {group: typed[group] for group in groups}
    records = _records_by_step(folder)
    ending = arm.ending.status if arm else last_start.get("ending")
    status = _status(folder, records[-1] if records else {}, values.get("trainer.steps"), ending)
    texts = {key: settings.text(value) for key, value in values.items()}
    return Run(folder, options, texts, list(typed), status, records)


def _status(folder: Path, last_record: dict[str, Any], steps: Any, ending: str | None) -> str:
    if steps is None:  # the length was given in epochs
        is_complete = ending == "finished" or (folder / "model").is_dir()
    else:
        is_complete = settings.text(last_record.get("step")) == settings.text(steps)
    if last_record and is_complete:
        is_healthy = _is_finite(last_record.get("val/nelbo", 0)) and ending != "diverged"
        return "finished" if is_healthy else "diverged"
    if ending in FAILURES:
        return str(ending)
    return "unfinished" if _is_finite(last_record.get("train/loss", 0)) else "diverged"


@functools.cache
def _options_of_recipe(recipe: str | None) -> dict[str, str]:
    try:
        return command.choices("train", [f"recipe={recipe}"] if recipe else [])
    except UserError:  # a user's own recipe is not at hand
        return {"recipe": str(recipe)}


def _records_by_step(folder: Path) -> list[dict[str, Any]]:
    try:
        records = read_metrics(folder, strict=True)
    except (OSError, ValueError) as error:
        raise UserError(
            f"{folder / METRICS} cannot be read: {error}. Restore it, or move that run out of the folder."
        ) from None
    by_step: dict[float, dict[str, Any]] = {}
    for record in records:
        by_step.setdefault(record["step"], {}).update(record)
    return [by_step[step] for step in sorted(by_step)]


def _is_finite(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)
