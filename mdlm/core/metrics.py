"""Reads a run's metrics.jsonl."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

METRICS = "metrics.jsonl"
# A run is judged by the first of these that it logs. Post-training moves away from its data, so its NELBO says little.
GOALS = ("val/reward", "val/preference_accuracy", "val/agreement", "val/nelbo")
HIGHER_IS_BETTER = GOALS[:3]


def goal_of(records: Iterable[dict[str, Any]]) -> str:
    logged = {name for record in records for name in record}
    return next((name for name in GOALS if name in logged), GOALS[-1])


def read_metrics(run_dir: Path, strict: bool = False) -> list[dict[str, Any]]:
    return list(iter_metrics(run_dir, strict))


def iter_metrics(run_dir: Path, strict: bool = False) -> Iterator[dict[str, Any]]:
    """Yield the records in order, less a last line that is still being written or that a crash cut short.

    Any other damaged line is passed over too, unless `strict` makes it a ValueError.
    """
    path = run_dir / METRICS
    if not path.exists():
        return
    with path.open("rb") as lines:
        for number, line in enumerate(lines, 1):
            if record := parse_record(line):
                yield record
            elif strict and line.strip() and line.endswith(b"\n"):
                raise ValueError(f'line {number} is not a JSON object with a "step"')


def parse_record(line: str | bytes) -> dict[str, Any] | None:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return record if isinstance(record, dict) and isinstance(record.get("step"), int | float) else None
