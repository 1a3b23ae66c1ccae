"""A config as flat settings, and the hash of those that tell one arm from another."""

import hashlib
import json
from collections.abc import Collection, Mapping
from typing import Any

from mdlm.config.environment import FROM_ENV

# Names and places, which never tell two arms apart.
LABELS = ("run_dir", "save.dir", "hub", "name", "group", "tags", "grid", "dry_run", "allow_changes", FROM_ENV)
# How a run is executed and monitored, which tells two arms apart only if it is swept.
_EXECUTION = (
    *("hardware", "save", "tracker", "diagnostics", "sampler", "planned_mfu", "data.stage_dir"),
    *("trainer.max_hours", "trainer.log_every", "trainer.eval_every", "trainer.sample_every"),
    *("trainer.sample_length", "trainer.prompts", "trainer.samples_per_class"),
)


def flat(node: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for key, value in node.items():
        if isinstance(value, Mapping):
            settings |= flat(value, f"{prefix}{key}.")
        else:
            settings[f"{prefix}{key}"] = value
    return settings


def is_under(key: str, parents: Collection[str]) -> bool:
    return any(f"{key}.".replace("/", ".").startswith(f"{parent}.") for parent in parents)


def identifies_arm(key: str, swept: Collection[str] = ()) -> bool:
    if is_under(key, LABELS):
        return False
    return key == "hardware.precision" or is_under(key, swept) or not is_under(key, _EXECUTION)


def text(value: Any) -> str:
    """Format a value as it would be typed in an override. Equal numbers give equal text."""
    if isinstance(value, list):
        return f"[{','.join(map(text, value))}]"
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{text(item)}" for key, item in value.items()) + "}"
    if isinstance(value, float):
        return repr(value).removesuffix(".0")
    return json.dumps(value) if value is None or isinstance(value, bool) else str(value)


def fingerprint(config: Mapping[str, Any], swept: Collection[str]) -> str:
    identity = {key: text(value) for key, value in flat(config).items() if identifies_arm(key, swept)}
    return hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:10]
