"""Checkpoint folders: their names, and the manifest that tells a whole one from a torn or damaged one."""

import re
import shutil
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from mdlm.checkpoint.checksums import find_damage
from mdlm.config.migrate import migrate_settings
from mdlm.core.outputs import read_versioned, write_versioned
from mdlm.errors import UserError

MANIFEST = "checkpoint.json"
RUN_ID = "run_id"  # among its settings, since the checkpoints may be all that outlives a job
STEPS = "trainer.steps"
VALIDATION = "validation"  # among them too: a digest of what val/nelbo is measured on
OUR_FILE = re.compile(
    r"(training/)?shard-\d{5}(-\d+)?\.safetensors|\.?(checkpoint|config)\.json(\.partial)?"
    r"|tokenizer(_config)?\.json|chat_template\.jinja"
)
_FORMAT, _VERSION = "mdlm-checkpoint", 1


class Score(NamedTuple):
    nelbo: float | None
    validation: str | None  # None in release 0.1.0


@dataclass(frozen=True)
class Manifest:
    """Written last. A folder without one is not a checkpoint."""

    step: int
    settings: dict[str, Any]  # all that decides what is learned, by dotted key
    boundaries: list[int]  # of the curriculum, as absolute steps
    nelbo: float | None  # if this step was validated
    averaged: bool  # the top-level weights are a moving average, and the trained ones are in training/
    optimizer: dict[str, Any]  # the optimiser's state that is not in training/
    files: dict[str, list[int]]  # relative path: [bytes, CRC-32]

    @property
    def run_id(self) -> str | None:
        return self.settings.get(RUN_ID)

    @property
    def score(self) -> Score:
        return Score(self.nelbo, self.settings.get(VALIDATION))

    def write(self, folder: Path) -> None:
        write_versioned(folder / MANIFEST, _FORMAT, _VERSION, asdict(self))

    @staticmethod
    def read(folder: Path) -> "Manifest":
        try:
            stored = Manifest(**read_versioned(folder / MANIFEST, _FORMAT, _VERSION))
            return replace(stored, settings=migrate_settings(stored.settings))
        except (TypeError, AttributeError) as error:
            raise UserError(f"{folder / MANIFEST} is damaged: {error}. Restore it from a copy.") from None

    def damage(self, folder: Path, names: list[str]) -> str | None:
        """What is wrong with the first of these files that differs from what was written."""
        return find_damage(folder, {name: self.files[name] for name in names})


def root_for(run_dir: str | Path, save_dir: str | None) -> Path:
    """Where a run with these settings keeps its checkpoints."""
    return Path(save_dir).expanduser() if save_dir else Path(run_dir).expanduser() / "checkpoints"


def named(root: Path, step: int) -> Path:
    return root / f"step_{step:08}"


def step_of(folder: Path) -> int:
    return int(folder.name.removeprefix("step_"))


def step_folders(root: Path) -> list[Path]:
    """Return all under `root` that is named as a checkpoint, newest first."""
    found = (path for path in root.glob("step_*") if re.fullmatch(r"step_\d+", path.name))
    return sorted(found, key=step_of, reverse=True)


def finished(root: Path) -> list[Path]:
    """The checkpoints under `root`, newest first."""
    return [folder for folder in step_folders(root) if (folder / MANIFEST).exists()]


def foreign_files(folder: Path) -> list[Path]:
    """Return the files in a checkpoint's folder that no save writes."""
    if not folder.is_dir():
        return [folder] if folder.exists() else []
    files = (file for file in folder.rglob("*") if not file.is_dir())
    return [file for file in files if not OUR_FILE.fullmatch(file.relative_to(folder).as_posix())]


def can_rename(root: Path) -> bool:
    """Mounted buckets often cannot rename a folder."""
    probe, moved = root / ".probe.partial", root / ".probed.partial"
    try:
        probe.mkdir(exist_ok=True)
        (probe / "file").touch()
        probe.rename(moved)
    except OSError:
        return False
    finally:
        for folder in (probe, moved):
            shutil.rmtree(folder, ignore_errors=True)
    return True


def hidden(folder: Path) -> Path:
    """Where a folder is built before it takes its name, and where it goes to be deleted."""
    return folder.with_name(f".{folder.name}.partial")


def remove(folder: Path) -> None:
    """Delete a checkpoint so that an interruption never leaves something that passes for whole. Others' files stay."""
    if not folder.exists():
        return
    theirs = foreign_files(folder)
    if not theirs:
        with suppress(OSError):
            folder = folder.rename(folder.with_name(f".{folder.name}.old.partial"))
    (folder / MANIFEST).unlink(missing_ok=True)
    for path in [*sorted(folder.rglob("*"), reverse=True), folder]:
        if not path.is_dir() and path not in theirs:
            path.unlink()
        elif path.is_dir() and not any(path.iterdir()):
            path.rmdir()


def sweep_up(root: Path) -> None:
    """Delete what interrupted saves left behind."""
    for folder in root.glob(".step_*.partial"):
        shutil.rmtree(folder, ignore_errors=True)
