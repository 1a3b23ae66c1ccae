"""Reads a run's metrics.jsonl."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

METRICS = "metrics.jsonl"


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
