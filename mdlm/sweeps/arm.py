"""One run of a sweep: its name, its folder, and arm.json, which records how it ended."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal

import pydantic

from mdlm.config.migrate import migrate, migrate_choices
from mdlm.config.overrides import is_automatic, typed_values
from mdlm.core.outputs import read_versioned, write_versioned, writing
from mdlm.errors import UserError
from mdlm.sweeps import settings

RECORD = "arm.json"
_FORMAT = "mdlm-arm"
_VERSION = 1
FAILURES = ("diverged", "failed", "crashed")
_NAME_LENGTH = 150  # a file name may have 255 bytes


@dataclass(frozen=True)
class Ending:
    status: Literal["running", "finished", "stopped", "diverged", "failed", "crashed"]
    nelbo: float | None = None  # the final val/nelbo
    reason: str | None = None


@dataclass(frozen=True)
class Arm:
    name: str
    fingerprint: str
    overrides: list[str]
    choices: dict[str, str]  # the option of each group
    config: dict[str, Any]
    ending: Ending
    release: str = "0.1.0"  # the one version of mdlm that did not record itself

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
            arm = _ADAPTER.validate_python(read_versioned(path, _FORMAT, _VERSION))
        except pydantic.ValidationError:
            raise UserError(f"{path} is damaged. Delete it; the sweep will write it again.") from None
        return replace(arm, config=migrate(arm.config), choices=migrate_choices(arm.choices))


_ADAPTER = pydantic.TypeAdapter(Arm)


def with_stored_identity(arm: Arm, folder: Path, swept: list[str]) -> Arm:
    """Return `arm` with the fingerprint that it had before an upgrade, if it is stored in or beside `folder`."""
    records = [folder / RECORD] if (folder / RECORD).exists() else sorted(folder.parent.glob(f"*/{RECORD}"))
    for record in records:
        with suppress(UserError):  # a damaged record is reported in its own arm's turn
            stored = Arm.read(record.parent)
            assert stored
            if settings.fingerprint(stored.config, swept) == arm.fingerprint:
                return replace(arm, fingerprint=stored.fingerprint)
            # Another release had other defaults, so only the overrides can be compared.
            if stored.release != arm.release and _typed(stored, swept) == _typed(arm, swept):
                return replace(stored, ending=arm.ending)
    return arm


def _typed(arm: Arm, swept: list[str]) -> dict[str, str]:
    typed = typed_values(arm.overrides)
    if is_automatic(typed):
        typed["recipe"] = "shakespeare"  # the default of release 0.1.0
    return {key: value for key, value in typed.items() if settings.identifies_arm(key, swept)}


def arm_name(config: Mapping[str, Any], choices: Mapping[str, str], swept: list[str]) -> str:
    """Name an arm by its swept values, as in `optimizer=adamw,seed=1`."""
    values = settings.flat(config) | dict(choices)
    named = [key for key in swept if key in values and not settings.is_under(key, settings.LABELS)]
    return ",".join(f"{key}={settings.text(values[key])}" for key in named) or "run"


def arm_folder(parent: Path, name: str, fingerprint: str) -> Path:
    """Find an arm's folder by its fingerprint alone, so that sweeps over different keys share it, or name a new one."""
    # Without `=` and commas, the path can stand in another sweep's overrides.
    readable = re.sub(r"[^\w.+-]+", "_", name.replace("=", "-"), flags=re.ASCII)[:_NAME_LENGTH]
    return min(parent.glob(f"*_{fingerprint}"), default=parent / f"{readable}_{fingerprint}")
