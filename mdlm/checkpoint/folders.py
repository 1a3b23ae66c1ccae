"""Checkpoint folders. One is written in place, and counts only once its manifest, which comes last, is there."""

import re
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from mdlm.checkpoint.checksums import Checksum
from mdlm.config.migrate import migrate_settings
from mdlm.core.outputs import NewerFormat, read_versioned, sync, write_versioned
from mdlm.errors import UserError

MANIFEST = "checkpoint.json"
UNFINISHED = ".unfinished"  # marks a folder while it is being written or deleted
OUR_FILE = re.compile(
    r"(training/)?shard-\d{5}(-\d+)?\.safetensors|\.?(checkpoint|config)\.json(\.partial)?"
    r"|tokenizer(_config)?\.json|chat_template\.jinja|\.unfinished"
)
_FORMAT = ("mdlm-checkpoint", 1)

# Keys of a manifest's settings
RUN_ID = "run_id"
STEPS = "trainer.steps"
VALIDATION = "validation"  # a digest of what val/nelbo is measured on


class Score(NamedTuple):
    nelbo: float | None = None
    validation: str | None = None  # None in release 0.1.0


@dataclass(frozen=True)
class Manifest:
    step: int
    settings: dict[str, Any]  # all that decides what is learned, by dotted key
    boundaries: list[int]  # of the curriculum, as absolute steps
    nelbo: float | None  # if this step was validated
    averaged: bool  # the top-level weights are a moving average, and the trained ones are in training/
    optimizer: dict[str, Any]  # the optimiser's state that is not a tensor
    files: dict[str, Checksum]

    @property
    def run_id(self) -> str | None:
        return self.settings.get(RUN_ID)

    @property
    def score(self) -> Score:
        return Score(self.nelbo, self.settings.get(VALIDATION))

    @staticmethod
    def read(folder: Path) -> "Manifest":
        stored = read_versioned(folder / MANIFEST, *_FORMAT, Manifest)
        return replace(stored, settings=migrate_settings(stored.settings))

    @staticmethod
    def try_read(folder: Path) -> "Manifest | None":
        """Return None if the manifest is missing or damaged."""
        try:
            return Manifest.read(folder)
        except NewerFormat:
            raise
        except UserError:
            return None


def root_for(run_dir: str | Path, save_dir: str | None) -> Path:
    """Return where a run with these settings keeps its checkpoints."""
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
    """Return the checkpoints under `root`, newest first."""
    return [folder for folder in step_folders(root) if (folder / MANIFEST).exists()]


def is_unfinished(folder: Path) -> bool:
    return (folder / UNFINISHED).exists() and not (folder / MANIFEST).exists()


def foreign_files(folder: Path) -> list[Path]:
    """Return the files in a checkpoint's folder that no save writes."""
    if not folder.is_dir():
        return [folder] if folder.exists() else []
    files = (file for file in folder.rglob("*") if not file.is_dir())
    return [file for file in files if not OUR_FILE.fullmatch(file.relative_to(folder).as_posix())]


def begin(folder: Path) -> None:
    """Create a checkpoint's folder, in place of whatever an earlier save left under that name."""
    remove(folder)
    folder.mkdir(exist_ok=True)
    (folder / UNFINISHED).touch()


def commit(folder: Path, manifest: Manifest) -> None:
    """Make the files that were written since `begin` count as a checkpoint."""
    write_versioned(folder / MANIFEST, *_FORMAT, asdict(manifest))
    (folder / UNFINISHED).unlink(missing_ok=True)
    sync(folder)
    sync(folder.parent)


def remove(folder: Path) -> None:
    """Delete a checkpoint, manifest first, so that no remainder passes for whole. Other people's files stay."""
    if not folder.is_dir():
        return
    theirs = foreign_files(folder)
    with suppress(OSError):  # the disk may be full
        (folder / UNFINISHED).touch()
    (folder / MANIFEST).unlink(missing_ok=True)
    for path in [*sorted(folder.rglob("*"), reverse=True), folder]:
        if not path.is_dir() and path not in theirs:
            path.unlink()
        elif path.is_dir() and not any(path.iterdir()):
            path.rmdir()


def sweep_up(root: Path) -> None:
    """Delete what interrupted saves and deletions left behind."""
    for folder in filter(is_unfinished, step_folders(root)):
        with suppress(OSError):
            remove(folder)
