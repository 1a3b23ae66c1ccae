"""Reads a run's metrics.jsonl."""

import json
import re
from pathlib import Path
from typing import Any

METRICS = "metrics.jsonl"


def read_metrics(run_dir: Path, strict: bool = False) -> list[dict[str, Any]]:
    """Its records in order, less a last line that is still being written or that a crash cut short.

    Any other damaged line is passed over too, unless `strict` makes it a ValueError.
    """
    path = run_dir / METRICS
    content = path.read_bytes() if path.exists() else b""
    lines = re.split(r"\r\n?|\n", content.decode(json.detect_encoding(content), errors="replace"))
    records = []
    for number, line in enumerate(lines, 1):
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):
            record = None
        if isinstance(record, dict) and isinstance(record.get("step"), int | float):
            records.append(record)
        elif strict and line.strip() and number < len(lines):
            raise ValueError(f'line {number} is not a JSON object with a "step"')
    return records
