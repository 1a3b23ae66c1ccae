"""The keys of conf/train.yaml that name no class. This module needs no torch, so they are checked at once."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from mdlm.config.files import CONF
from mdlm.config.instantiate import check_group, checked
from mdlm.config.mistakes import as_group, key_hint
from mdlm.config.overrides import AUTO
from mdlm.core.hub_client import check_id
from mdlm.errors import BelowOne, Count, Natural, Positive, Seed, UserError


@dataclass(frozen=True)
class RunSettings:
    """The top-level keys."""

    seed: Seed
    run_dir: str | None
    name: str | None
    group: str | None
    tags: list[str]
    init_from: str | None
    resume_from: str | None
    resume_optimizer: bool
    start_step: Count | None
    allow_changes: bool | list[str]
    dry_run: bool
    planned_mfu: Annotated[float, Field(gt=0, le=1)]

    def __post_init__(self) -> None:
        if self.init_from is not None and self.resume_from is not None:
            raise UserError("Set init_from (weights only) or resume_from (the whole state), not both.")
        if self.start_step is not None and self.resume_from is not None:
            raise UserError("resume_from continues at its own step. Drop start_step, or use init_from.")


@dataclass(frozen=True)
class TrainerSettings:
    steps: Count | None
    tokens: Count | None
    epochs: Positive | None
    batch_size: Count
    seq_len: Annotated[Natural, BeforeValidator(lambda length: length or 0)]  # 0 until the data has told it
    grad_clip: Positive | None
    ema_decay: BelowOne | None
    max_skipped_steps: Count
    max_hours: Positive | None
    log_every: Count
    eval_every: Natural | None
    eval_tokens: Count
    eval_draws: Count
    sample_every: Natural | None
    sample_length: Count
    prompts: list[str]
    samples_per_class: Natural


@dataclass(frozen=True)
class SaveSettings:
    every: Natural | None
    keep: Count
    best: bool
    dir: str | None
    background: bool
    dtype: Literal["float32", "bfloat16"]


@dataclass(frozen=True)
class HubSettings:
    repo_id: str | None
    private: bool
    squash: bool

    def __post_init__(self) -> None:
        if self.repo_id:
            check_id("hub.repo_id (or $HF_REPO_ID)", self.repo_id)


def run_settings(config: Mapping[str, Any]) -> RunSettings:
    return RunSettings(**checked(RunSettings, _top_level(config)))


def hub_settings(config: Mapping[str, Any]) -> HubSettings:
    return HubSettings(**checked(HubSettings, check_group(config["hub"], "hub"), "hub"))


def check_settings(config: Mapping[str, Any], overrides: list[str]) -> None:
    """Refuse a misspelt key, and an impossible value of these settings. `instantiate` checks the other values."""
    for override in overrides:
        key, _, value = override.lstrip("+").partition("=")
        if as_group(key) != key and value.isidentifier():
            raise UserError(f"{key} is a group. Choose its option with a slash: {as_group(key)}={value}")
        if override.startswith("+"):  # Hydra itself refuses an unknown key without a +
            _check_added_key(config, key)
    checked(RunSettings, _known_values(_top_level(config)))
    for group, kind in (("trainer", TrainerSettings), ("save", SaveSettings), ("hub", HubSettings)):
        checked(kind, _known_values(check_group(config[group], group)), group)


def _top_level(config: Mapping[str, Any]) -> dict[str, Any]:
    return {field.name: config[field.name] for field in fields(RunSettings)}


def _known_values(node: Mapping[str, Any]) -> dict[str, Any]:
    """Leave out the values that are derived later, or that differ between the jobs of a sweep."""
    return {key: value for key, value in node.items() if value != AUTO and "${" not in str(value)}


def _check_added_key(config: Mapping[str, Any], key: str) -> None:
    """Every key of our own classes stands in one of our YAML files. A user's class may take any."""
    group, _, rest = key.partition(".")
    name = rest.partition(".")[0]
    if group not in config:  # an option of a group, or one of Hydra's own keys
        return
    if not (CONF / group).is_dir():
        if not any(
            _declares(file.read_text("utf-8"), f"^{re.escape(group)}") for file in CONF.glob("*.yaml")
        ):
            raise UserError(f"Unknown key {group}. {key_hint(group, config.keys() - {group}, config)}")
        return
    node = config[group]
    is_ours = isinstance(node, Mapping) and str(node.get("_target_")).startswith("mdlm.")
    if not name or not is_ours:
        return
    files = [CONF / "train.yaml", *(CONF / group).rglob("*.yaml")]
    if not any(_declares(file.read_text("utf-8"), f"^[ -]*{re.escape(name)}") for file in files):
        key = f"{group}.{name}"
        raise UserError(f"Unknown key {key}. {key_hint(key, node.keys() - {name}, config)}")


def _declares(yaml_text: str, key_pattern: str) -> bool:
    return re.search(f"{key_pattern}:", yaml_text, re.MULTILINE) is not None
