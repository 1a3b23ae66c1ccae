"""Runs a study's commands. A run that has finished is not started again, and one that was stopped continues."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any


def mdlm(command: str, *keys: object) -> None:
    subprocess.run([sys.executable, "-m", f"mdlm.{command}", *map(str, keys)], check=True)


def train(folder: Path, keys: str) -> list[dict[str, Any]]:
    """Return the run's metrics."""
    if not (folder / "model" / "config.json").exists():
        mdlm("train", *keys.split(), f"run_dir={folder}", "hub.repo_id=null")
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
