"""The run folder: claiming it, and recording what the run was."""

import datetime
import errno
import fcntl
import importlib.metadata
import logging
import platform
import re
import secrets
import subprocess
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import yaml

import mdlm
from mdlm.checkpoint import folders
from mdlm.checkpoint.files import read_versioned, write_versioned
from mdlm.errors import UserError
from mdlm.outputs import write_whole, writing

log = logging.getLogger(__name__)

_RECORD, _FORMAT, _VERSION = "run.json", "mdlm-run", 1
_WRITTEN = ("config.yaml", "metrics.jsonl", "curves.png", "model")
_PACKAGES = ("torch", "numpy", "hydra-core", "tokenizers", "safetensors")
_LOCK_PATIENCE = 3  # seconds, for the ranks of a run that has just been killed to go


def fresh_name() -> str:
    return f"runs/{datetime.datetime.now():%Y-%m-%d_%H-%M-%S}_{secrets.token_hex(2)}"


@contextmanager
def claimed(run_dir: Path, root: Path) -> Iterator[None]:
    """Hold the run's folder and its checkpoints' against other runs. The locks end with the process."""
    if (run_dir / _RECORD).exists():
        read_versioned(run_dir / _RECORD, _FORMAT, _VERSION)
    elif theirs := [name for name in _WRITTEN if (run_dir / name).exists()]:
        raise UserError(
            f"run_dir={run_dir} holds a {theirs[0]} that no run wrote. Name an empty or a new folder."
        )
    with ExitStack() as locks:
        locks.enter_context(_lock(run_dir, "run_dir"))
        if root.resolve() != run_dir.resolve():
            locks.enter_context(_lock(root, "save.dir"))
        if (saved_in := folders.last_saved_in(run_dir)) and not folders.finished(root):
            raise UserError(
                f"run_dir={run_dir} has saved checkpoints in {saved_in}, but there are none in {root}, and starting "
                "again would erase its record. Name their folder with save.dir, or name a new run_dir."
            )
        folders.sweep_up(root)
        yield


def record(run_dir: Path, config: Mapping[str, Any], command: list[str], first_step: int) -> None:
    """run.json lists every start of the run; config.yaml is the latest one's."""
    path = run_dir / _RECORD
    starts = read_versioned(path, _FORMAT, _VERSION)["starts"] if path.exists() else []
    start = {
        "time": datetime.datetime.now().astimezone().isoformat(timespec="seconds"),
        "first_step": first_step,
        "command": without_secrets(command),
        "git_commit": _git_commit(),
        "versions": {"mdlm": mdlm.__version__, "python": platform.python_version()}
        | {name: importlib.metadata.version(name) for name in _PACKAGES},
    }
    write_versioned(path, _FORMAT, _VERSION, {"starts": [*starts, start]})
    write_whole(
        run_dir / "config.yaml", yaml.safe_dump(without_secrets(config), sort_keys=False, allow_unicode=True)
    )


@contextmanager
def _lock(folder: Path, key: str) -> Iterator[None]:
    with writing(folder, key):
        folder.mkdir(parents=True, exist_ok=True)
        file = (folder / ".lock").open("w")
    with file:
        deadline = time.monotonic() + _LOCK_PATIENCE
        while True:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except OSError as error:
                if error.errno not in (errno.EAGAIN, errno.EACCES):
                    log.warning(
                        f"{folder} cannot be locked ({error.strerror}). Make sure no other run uses it."
                    )
                    break
                if time.monotonic() > deadline:
                    raise UserError(
                        f"Another run is writing to {folder}. Stop it, or name another {key}."
                    ) from None
                time.sleep(0.1)
        yield


def without_secrets(value: Any) -> Any:
    """No key of ours takes one, but a user's own class may."""
    if isinstance(value, Mapping):
        return {key: "***" if is_secret(str(key)) else without_secrets(item) for key, item in value.items()}
    if isinstance(value, list):
        return [without_secrets(item) for item in value]
    if isinstance(value, str):  # an override, or a run's name that lists several
        for key in re.finditer(r"(?:^|,)([^,=]+)=", value):
            if is_secret(key[1]):
                return f"{value[: key.end()]}***"
    return value


def is_secret(key: str) -> bool:
    return bool(re.search(r"(api_key|password|secret|(^|\.|hf_|auth_|access_)token)$", key.lower()))


def _git_commit() -> str | None:
    """Of this package's checkout, if it runs from one."""
    checkout = Path(mdlm.__file__).parents[1]
    if not (checkout / ".git").exists():
        return None
    try:
        command = [
            "git",
            "--no-optional-locks",
            "-C",
            str(checkout),
            "describe",
            "--always",
            "--dirty",
            "--abbrev=40",
        ]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return None
