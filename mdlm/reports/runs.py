"""Reads run folders."""

import functools
import itertools
import json
import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from mdlm.checkpoint import run_record
from mdlm.config import command
from mdlm.config.environment import FROM_ENV
from mdlm.core.metrics import METRICS, read_metrics
from mdlm.errors import UserError
from mdlm.sweeps import arm, settings

_MARKS = {"config.yaml", METRICS}


@dataclass(frozen=True)
class Run:
    folder: Path
    options: dict[str, str]  # of each group
    values: dict[str, str]  # of the config's dotted keys, as they would be typed
    typed: list[str]  # the keys and groups that its command named
    status: str  # finished, unfinished, diverged, failed or crashed
    records: list[dict[str, Any]]  # of metrics.jsonl

    @property
    def seed(self) -> str:
        return self.values.get("seed", "0")

    def setting(self, key: str) -> str | None:
        return self.options.get(key, self.values.get(key))

    def final(self, metric: str) -> float | None:
        """Only of a finished run: an early value would pass for a bad result."""
        logged = [record[metric] for record in self.records if metric in record]
        return float(logged[-1]) if self.status == "finished" and logged and _is_number(logged[-1]) else None

    def curve(self, metric: str) -> list[tuple[float, float, float]]:
        """(tokens, seconds, value). The seconds are those of training steps, and NaN if no speed was logged."""
        points, tokens, seconds = [], 0, 0.0
        for record in self.records:
            if _is_number(record.get("tokens")):
                speed = record.get("perf/tokens_per_s")
                seconds += (record["tokens"] - tokens) / speed if _is_number(speed) and speed else math.nan
                tokens = record["tokens"]
                if _is_number(record.get(metric)):
                    points.append((tokens, seconds, float(record[metric])))
        return points

    def tokens_to(self, metric: str, target: float, maximize: bool = False) -> float | None:
        """Where the curve first gets there, on a straight line between two measurements."""
        curve = self.curve(metric)
        for (before, _, was), (tokens, _, value) in itertools.pairwise(curve[:1] + curve):
            if value >= target if maximize else value <= target:
                return (
                    tokens
                    if tokens == before
                    else before + (tokens - before) * (target - was) / (value - was)
                )
        return None


def find_runs(folder: str | Path) -> list[Run]:
    """All runs at any depth under `folder`."""
    root = Path(folder).expanduser()
    if not root.is_dir():
        raise UserError(
            f"sweep={folder} is not a folder. Name one that holds run folders, as multirun/NAME does."
        )
    runs = [_read(found) for found in _run_folders(root)]
    if not runs:
        raise UserError(f"sweep={folder} holds no run. Name a folder that mdlm train -m has filled.")
    for (
        run
    ) in runs:  # one from before an upgrade lacks the keys that came with it, and is no other arm for that
        alike = {key for other in runs if other.options == run.options for key in other.values}
        if lacking := alike - run.values.keys():
            shipped = settings.shipped(run.options)
            run.values.update({key: shipped[key] for key in sorted(lacking & shipped.keys())})
    return runs


@functools.cache
def default_settings() -> dict[str, str]:
    values = settings.flat(command.compose("train"))
    return {key: settings.text(value) for key, value in values.items()} | _default_options(None)


def _run_folders(root: Path) -> Iterator[Path]:
    seen = set()
    for parent, folders, files in os.walk(root, followlinks=True):
        here, is_run = Path(parent), arm.RECORD in files or set(files) >= _MARKS
        is_new = here.resolve() not in seen
        seen.add(here.resolve())
        folders[:] = sorted(name for name in folders if is_new and not is_run and not name.startswith("."))
        if is_run and is_new:
            yield here


def _read(folder: Path) -> Run:
    recorded, records = arm.Arm.read(folder), _by_step(folder)
    started = (folder / "config.yaml").exists()
    config = recorded.config if recorded and not started else _config(folder / "config.yaml")
    values = settings.flat(config)
    for key in config.get(FROM_ENV, []):  # a checkpoint's digest tells the values of one variable apart
        values[key] = run_record.setting(run_record.checkpoints_of(folder), key) or values.get(key)
    start = _last_start(folder / "run.json")
    overrides = recorded.overrides if recorded else [str(word) for word in start.get("command", [])]
    typed = {key.lstrip("+~"): value for key, _, value in (each.partition("=") for each in overrides)}
    options = recorded.choices if recorded else _options(config, typed) if overrides else {}

    last, steps = records[-1] if records else {}, values.get("trainer.steps")
    ended = recorded.ending.status if recorded else start.get("ending")
    if steps is None:  # the run was given in epochs
        is_whole = ended == "finished" or (folder / "model").is_dir()
    else:
        is_whole = settings.text(last.get("step")) == settings.text(steps)
    if records and is_whole:
        status = "finished" if _is_number(last.get("val/nelbo", 0)) and ended != "diverged" else "diverged"
    elif ended in ("diverged", "failed", "crashed"):
        status = ended
    else:
        status = "unfinished" if _is_number(last.get("train/loss", 0)) else "diverged"
    return Run(
        folder, options, {key: settings.text(values[key]) for key in values}, list(typed), status, records
    )


def _options(config: dict[str, Any], typed: dict[str, str]) -> dict[str, str]:
    """Of a run that no sweep recorded: those typed, over its recipe's."""
    defaults = _default_options(typed.get("recipe"))
    groups = [key for key in typed if key in defaults or isinstance(config.get(key), dict)]
    return defaults | {group: typed[group] for group in groups}


@functools.cache
def _default_options(recipe: str | None) -> dict[str, str]:
    with suppress(UserError):  # a user's own recipe is not at hand
        return command.choices("train", [f"recipe={recipe}"] if recipe else [])
    return {"recipe": str(recipe)}


def _last_start(path: Path) -> dict[str, Any]:
    """Older runs record less in it, and the report does without."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        return dict(json.loads(path.read_bytes())["starts"][-1])
    return {}


def _config(path: Path) -> dict[str, Any]:
    try:
        config = yaml.safe_load(path.read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise _damaged(path, re.sub(r"\s+", " ", str(error))) from None
    if not isinstance(config, dict):
        raise _damaged(path, "it holds no keys")
    return config


def _by_step(folder: Path) -> list[dict[str, Any]]:
    try:
        records = read_metrics(folder, strict=True)
    except (OSError, ValueError) as error:
        raise _damaged(folder / METRICS, str(error)) from None
    by_step: dict[float, dict[str, Any]] = {}
    for record in records:
        by_step.setdefault(record["step"], {}).update(record)
    return [by_step[step] for step in sorted(by_step)]


def _damaged(path: Path, cause: str) -> UserError:
    return UserError(f"{path} cannot be read: {cause}. Restore it, or move that run out of the folder.")


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)
