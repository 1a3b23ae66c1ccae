"""A run that continues keeps the settings that it began with, except where the command line says otherwise."""

import copy
import glob
import os
import sys
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from mdlm.checkpoint import folders
from mdlm.checkpoint.run_record import RunRecord, checkpoint_root
from mdlm.config import environment
from mdlm.config.command import Config
from mdlm.config.environment import FROM_ENV
from mdlm.config.files import CONF
from mdlm.config.overrides import AUTO, is_automatic, is_demo_data, typed_values
from mdlm.config.stored import read_config
from mdlm.core.secrets import REDACTED, is_secret
from mdlm.errors import UserError
from mdlm.interop.locate import checkpoints_in
from mdlm.training.run_dir import RunDir

OBJECTIVE_PARTS = ("masking", "time_sampling", "weighting")
LEARNING_GROUPS = (
    "task",
    "model",
    "adapter",
    "optimizer",
    "lr_schedule",
    "curriculum",
    "objective",
    *OBJECTIVE_PARTS,
)
LEARNING_KEYS = ("batch_size", "seq_len", "grad_clip", "ema_decay", "steps")  # in `trainer`
BPE_KEYS = ("tokenizer", "vocab_size")  # in `data`; a checkpoint has them if its run trained a BPE
READING_KEYS = ("version", "max_gb")  # in `data`; they decide which tokens the same path gives
_CHAT_DEFAULTS_OF_FIRST_RELEASE = {"answer_tail": 64, "pack_conversations": False}
_OF_ONE_START = ("run_dir", "dry_run", "allow_changes", "trainer.max_hours")
_PATHS = ("data.path", "data.val_path", "data.tokenizer", "data.stage_dir", "save.dir", "tracker.aim.repo")
_PATHS_UNTIL_SAVED = ("init_from", "resume_from", "model.embedding_from")


@dataclass
class StoredRun:
    config: Config | None = None  # the run folder's config.yaml, as it is stored
    settings: dict[str, Any] = field(default_factory=dict)  # the checkpoint's, by dotted key
    typed: dict[str, str] = field(default_factory=dict)  # the overrides of its earlier starts
    working_folders: list[Path] = field(default_factory=list)  # of those starts, the likeliest first
    is_of_first_release: bool = False


def find_stored_run(
    config: Config, typed: dict[str, str], hub_settings: dict[str, Any] | None
) -> StoredRun | None:
    """Return what is stored of the run in `run_dir`, or else of the one in `hub.repo_id` or `resume_from`."""
    stored = StoredRun()
    if config["run_dir"] is not None:
        run_dir = RunDir.of(config)
        stored = _read_run_folder(run_dir.path)
        if stored.config and not config["save"]["dir"] and "save.dir" not in typed:
            run_dir = replace(run_dir, root=checkpoint_root(run_dir.path))
        checkpoints = run_dir.checkpoints(lambda: (hub_settings or {}).get(folders.RUN_ID))
        stored.settings = _newest_settings(checkpoints)
    stored.settings = stored.settings or hub_settings or {}
    # A run that has saved nothing starts anew from a command that names its data.
    if stored.settings or (stored.config and is_demo_data(config)):
        return stored
    if config["resume_from"] is None:
        return None
    other = Path(str(config["resume_from"])).expanduser()
    settings = {}
    if other.exists() or not config["dry_run"]:
        with suppress(UserError):  # it may be TorchDiff's, which holds weights alone
            settings = _newest_settings(checkpoints_in(str(config["resume_from"])))
    if not config["resume_optimizer"]:
        settings = {key: value for key, value in settings.items() if not key.startswith("optimizer.")}
    return StoredRun(None, settings, _read_run_folder(other).typed) if settings else None


def continue_with(stored: StoredRun, composed: Config, typed: dict[str, str]) -> Config:
    """Return the stored config, overridden by what was typed. An `auto` keeps the value that it had."""
    kept_options = [
        key for key in typed if key in (*LEARNING_GROUPS, "data") and not _is_new_option(key, typed, stored)
    ]
    replaced = [key for key in [*typed, *_OF_ONE_START] if key not in kept_options]
    stored_config = _restored(stored, replaced)
    _check_resume_from(stored, stored_config, composed)
    before = copy.deepcopy(composed | stored_config)
    _apply_settings(before, stored.settings)
    if stored_config and stored.settings:  # it may have been lengthened since it last saved
        before["trainer"]["steps"] = max(
            before["trainer"]["steps"], int(stored_config["trainer"]["steps"] or 0)
        )
    config = copy.deepcopy(before)

    if not is_automatic(typed) and _is_new_option("recipe", typed, stored):
        config = copy.deepcopy(composed)
    is_repo_in_environment = config["hub"]["repo_id"] == os.environ.get("HF_REPO_ID")
    if stored.is_of_first_release and not is_demo_data(composed) and not is_repo_in_environment:
        config["hub"] = composed["hub"]  # there, a whole command that named no repo asked for no uploads
    for key in replaced:
        _copy_key(composed, config, key.split("."))

    for group in (*LEARNING_GROUPS, "trainer"):
        for key, value in config[group].items():
            if value == AUTO:
                config[group][key] = before[group].get(key, AUTO)
    for key, part in _objective_links(before).items():  # those groups may have been overridden
        if config["objective"].get(key) == before[part]:
            config["objective"][key] = config[part]
    _fill_secrets(config, composed, "")
    if from_env := [*composed.get(FROM_ENV, []), *stored_config.get(FROM_ENV, [])]:
        config[FROM_ENV] = from_env
    return config


def _restored(stored: StoredRun, replaced: list[str]) -> Config:
    """Return the stored config with the environment's values, and with paths that hold in the current folder."""
    config = stored.config or {}
    try:
        config = environment.restore(copy.deepcopy(config))
    except UserError:  # a variable is not set, which is fine if the command replaces the keys that read it
        copies = [
            name.replace(part, f"objective.{key}", 1)
            for key, part in _objective_links(config).items()
            for name in replaced
        ]
        config = environment.restore(config, [*replaced, *copies])
    elsewhere = [folder for folder in stored.working_folders if folder != Path.cwd()]
    sys.path += [str(folder) for folder in elsewhere if str(folder) not in sys.path]  # for the user's classes
    for key in _PATHS if stored.settings else (*_PATHS, *_PATHS_UNTIL_SAVED):
        *groups, name = key.split(".")
        node = config
        for group in groups:
            node = node.get(group) or {}
        if isinstance(node.get(name), str) and node[name] not in ("bpe", "bytes"):
            node[name] = _relocated(node[name], stored.working_folders)
    return config


def _relocated(path: str, working_folders: list[Path]) -> str:
    for folder in working_folders:
        if os.path.lexists(folder / path) or any(glob.iglob(path, root_dir=folder, recursive=True)):  # noqa: PTH207
            return path if folder == Path.cwd() else str(folder / path)
    return path


def _check_resume_from(stored: StoredRun, stored_config: Config, composed: Config) -> None:
    named = composed["resume_from"]
    began_from = stored_config.get("resume_from")
    if not (named and stored_config and stored.settings) or named == began_from:
        return
    path = Path(str(named)).expanduser().resolve()
    if not began_from or path not in [(folder / began_from).resolve() for folder in stored.working_folders]:
        raise UserError(
            f"run_dir={composed['run_dir']} holds a run, which always continues from its own newest checkpoint. "
            f"To start from resume_from={named}, name a new run_dir."
        )


def _fill_secrets(node: dict[str, Any], composed: Any, prefix: str) -> None:
    """A secret that was typed is stored as stars, so the command must give it again."""
    for key, value in node.items():
        given = composed.get(key) if isinstance(composed, dict) else None
        if isinstance(value, dict):
            _fill_secrets(value, given, f"{prefix}{key}.")
        elif value == REDACTED and is_secret(key):
            if given is None:
                raise UserError(
                    f"{prefix}{key} is a secret, so the run did not store it. Put it in a variable, and add "
                    f"'+{prefix}{key}=${{oc.env:NAME}}'."
                )
            node[key] = given


def _is_new_option(group: str, typed: dict[str, str], stored: StoredRun) -> bool:
    """An option of ours that the run began with is no change, even if a later release defines it differently."""
    began_with = {"recipe": "shakespeare"} | stored.typed
    return typed[group] != began_with.get(group) or not (CONF / group / f"{typed[group]}.yaml").exists()


def _read_run_folder(folder: Path) -> StoredRun:
    if not (config := read_config(folder)):
        return StoredRun()
    record = RunRecord.read(folder)
    typed = typed_values(word for start in record.starts for word in start["command"])
    return StoredRun(config, {}, typed, record.working_folders(folder), record.id is None)


def _newest_settings(checkpoints: list[Path]) -> dict[str, Any]:
    """A damaged checkpoint is reported later, when the run looks for its start."""
    for folder in checkpoints:
        with suppress(UserError):
            return folders.Manifest.read(folder).settings
    return {}


def _apply_settings(config: Config, settings: dict[str, Any]) -> None:
    """Put a checkpoint's settings into `config`."""
    links = _objective_links(config)
    for group in LEARNING_GROUPS:
        prefix = f"{group}."
        node = {key.removeprefix(prefix): value for key, value in settings.items() if key.startswith(prefix)}
        # A checkpoint may come from anyone, so it never chooses code that is not ours.
        target = node.pop("_target_", None)
        usable = {key: value for key, value in node.items() if _is_usable(value) and key != "reward"}
        if target == config[group].get("_target_"):
            unusable = {
                key: config[group][key] for key in node.keys() - usable.keys() if key in config[group]
            }
            config[group] = {"_target_": target} | usable | unusable
        elif group != "objective" and _is_shipped(group, target):
            config[group] = {"_target_": target} | usable
    config["objective"] |= {key: config[part] for key, part in links.items()}

    for key in ["seed", *(f"trainer.{key}" for key in LEARNING_KEYS), *(f"data.{key}" for key in BPE_KEYS)]:
        if key in settings and _is_usable(settings[key]):
            group, _, name = key.rpartition(".")
            (config[group] if group else config)[name] = settings[key]
    if settings and config["data"].get("_target_") == "mdlm.data.Files":
        config["data"]["version"] = settings["data.version"]
        config["data"]["max_gb"] = settings["data.max_gb"]
        for key, default in _CHAT_DEFAULTS_OF_FIRST_RELEASE.items():
            if config["data"]["version"] == 1 and config["data"].get(key) is None:
                config["data"][key] = default
    if settings:
        config["trainer"] |= {"tokens": None, "epochs": None}


def _objective_links(config: Config) -> dict[str, str]:
    """Map each key of the objective that is a copy of another group to that group."""
    return {
        key: part
        for key, value in config["objective"].items()
        for part in OBJECTIVE_PARTS
        if value == config[part]
    }


def _is_usable(value: Any) -> bool:
    return "_target_" not in str(value) and value != REDACTED and not environment.is_reference(value)


def _is_shipped(group: str, target: str | None) -> bool:
    return any(f"_target_: {target}\n" in file.read_text("utf-8") for file in (CONF / group).rglob("*.yaml"))


def _copy_key(source: Any, target: dict[str, Any], path: list[str]) -> None:
    key, *rest = path
    if key not in source:
        target.pop(key, None)
    elif rest and isinstance(source[key], dict) and isinstance(target.get(key), dict):
        _copy_key(source[key], target[key], rest)
    else:
        target[key] = copy.deepcopy(source[key])
