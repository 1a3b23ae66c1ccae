"""A run folder's config.yaml."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from mdlm.config import environment
from mdlm.config.migrate import migrate
from mdlm.errors import UserError

RUN_CONFIG = "config.yaml"
RUN_RECORD = "run.json"


def holds_run(run_dir: str | Path) -> bool:
    folder = os.path.expanduser(run_dir)  # noqa: PTH111 (Path's raises for unknown users)
    return all(os.path.isfile(Path(folder, name)) for name in (RUN_CONFIG, RUN_RECORD))  # noqa: PTH113


def read_config(run_dir: str | Path) -> dict[str, Any]:
    """Return the stored config in today's form, or nothing if the folder holds no run."""
    if not holds_run(run_dir):
        return {}
    path = Path(run_dir).expanduser() / RUN_CONFIG
    try:
        return migrate(dict(yaml.load(path.read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))))
    except (OSError, yaml.YAMLError, TypeError, ValueError):
        raise UserError(
            f"{path} is damaged. Restore it, or delete it and repeat the run's whole command."
        ) from None


def restore_group(stored: Mapping[str, Any], group: str) -> dict[str, Any]:
    """Return one group of a stored config, without needing the variables that only its other groups read."""
    others = [key for key in stored.get(environment.FROM_ENV, []) if not key.startswith(f"{group}.")]
    return environment.restore(stored, others).get(group, {})


def has_key(config: Any, key: str) -> bool:
    for name in key.split("."):
        if not isinstance(config, dict) or name not in config:
            return False
        config = config[name]
    return True
