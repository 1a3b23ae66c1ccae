"""One job of a sweep: its name, its folder, and arm.json, which says how it ended."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal

import pydantic

from mdlm.checkpoint.files import read_versioned, write_versioned
from mdlm.errors import UserError
from mdlm.outputs import writing
from mdlm.sweeps import settings

RECORD, _FORMAT, _VERSION = "arm.json", "mdlm-arm", 1
_NAME_LENGTH = 150  # a file's name holds 255

Status = Literal["running", "finished", "stopped", "diverged", "failed", "crashed"]


@dataclass(frozen=True)
class Ending:
    status: Status
    nelbo: float | None = None  # the final one
    reason: str | None = None


@dataclass(frozen=True)
class Arm:
    name: str
    fingerprint: str
    overrides: list[str]
    choices: dict[str, str]
    config: dict[str, Any]
    ending: Ending

    def write(self, folder: Path) -> None:
        with writing(folder, "run_dir"):
            folder.mkdir(parents=True, exist_ok=True)
            write_versioned(folder / RECORD, _FORMAT, _VERSION, asdict(self))

    @staticmethod
    def read(folder: Path) -> "Arm | None":
        path = folder / RECORD
        if not path.exists():
            return None
        try:
            return _ADAPTER.validate_python(read_versioned(path, _FORMAT, _VERSION))
        except pydantic.ValidationError:
            raise UserError(f"{path} is damaged. Delete it; the sweep will write it again.") from None


_ADAPTER = pydantic.TypeAdapter(Arm)


def as_stored(arm: Arm, config: Mapping[str, Any], swept: list[str], folder: Path) -> Arm:
    """`arm` as an earlier release knew it, if that ran it in or beside `folder`: without the keys added since.

    `config` is the arm's, with its secrets. A key that the user has set is always a difference.
    """
    now, typed = settings.flat(config), [word.partition("=")[0].lstrip("+") for word in arm.overrides]
    for record in (
        [folder / RECORD] if (folder / RECORD).exists() else sorted(folder.parent.glob(f"*/{RECORD}"))
    ):
        with suppress(UserError):  # a damaged record is reported in its own arm's turn
            earlier = Arm.read(record.parent) or arm
            lacking = now.keys() - settings.flat(earlier.config).keys()
            if (
                not lacking
                or settings.fingerprint(settings.without(config, lacking), swept) != earlier.fingerprint
            ):
                continue
            shipped = settings.shipped(earlier.choices)
            newer = {key for key in lacking - {*typed} if shipped.get(key) == settings.text(now[key])}
            if settings.fingerprint(settings.without(config, newer), swept) == earlier.fingerprint:
                return replace(
                    arm, fingerprint=earlier.fingerprint, config=settings.without(arm.config, newer)
                )
    return arm


def name_of(config: Mapping[str, Any], choices: Mapping[str, str], swept: list[str]) -> str:
    """Such as `optimizer=adamw,seed=1`."""
    values = settings.flat(config) | dict(choices)
    named = [key for key in swept if key in values and not settings.is_under(key, settings.LABELS)]
    return ",".join(f"{key}={settings.text(values[key])}" for key in named) or "run"


def folder_of(parent: Path, name: str, fingerprint: str) -> Path:
    """The fingerprint alone finds it again, so another sweep, which varies other keys, shares the arm."""
    # No `=` or comma, so that the path can stand in another sweep's overrides.
    readable = re.sub(r"[^\w.+-]+", "_", name.replace("=", "-"), flags=re.ASCII)[:_NAME_LENGTH]
    return min(parent.glob(f"*_{fingerprint}"), default=parent / f"{readable}_{fingerprint}")
