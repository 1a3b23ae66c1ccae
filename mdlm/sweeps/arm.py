"""One job of a sweep: its name, its folder, and arm.json, which says how it ended."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal

import pydantic

from mdlm.config.environment import FROM_ENV
from mdlm.config.overrides import AUTO, typed_values
from mdlm.core.outputs import read_versioned, write_versioned, writing
from mdlm.errors import UserError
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
    release: str = "0.1.0"  # of mdlm; that one did not record it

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


def from_earlier_release(arm: Arm, folder: Path) -> Arm:
    """Return `arm` as an earlier release recorded it in or beside `folder`, if one did.

    Defaults change between releases, and fingerprints with them, so such an arm is known by what was typed.
    """
    records = [folder / RECORD] if (folder / RECORD).exists() else sorted(folder.parent.glob(f"*/{RECORD}"))
    for record in records:
        with suppress(UserError):  # a damaged record is reported in its own arm's turn
            earlier = Arm.read(record.parent)
            if earlier and earlier.release != arm.release and _agree_as_typed(arm, earlier):
                return replace(earlier, overrides=arm.overrides, ending=arm.ending)
    return arm


def _agree_as_typed(arm: Arm, earlier: Arm) -> bool:
    now = settings.flat(arm.config) | arm.choices
    then = settings.flat(earlier.config) | earlier.choices
    typed = typed_values([*earlier.overrides, *arm.overrides])
    if typed.get("recipe") == AUTO:
        del typed["recipe"]
    # An option is compared by its name, and anything else by all the keys under it.
    keys = typed.keys() & arm.choices.keys()
    keys |= {key for key in now | then if settings.is_under(key, typed.keys() - keys)}
    keys -= set(arm.config.get(FROM_ENV, []))  # only the earlier release stored their values
    counted = [key for key in keys if settings.shapes_result(key) or f"{key}=" in arm.name]
    return all(settings.text(now.get(key)) == settings.text(then.get(key)) for key in counted)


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
