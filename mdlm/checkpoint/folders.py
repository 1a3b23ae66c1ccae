"""Checkpoint folders: their names, and the manifest that tells a whole one from a torn or damaged one."""

import os
import re
import shutil
import zlib
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from mdlm.checkpoint.files import read_versioned, write_versioned
from mdlm.errors import UserError
from mdlm.outputs import write_whole

MANIFEST = "checkpoint.json"
RUN_ID = "run_id"  # among its settings, since the checkpoints may be all that outlives a job
_SAVED = ".saved_in"
_FORMAT, _VERSION = "mdlm-checkpoint", 1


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

    def write(self, folder: Path) -> None:
        write_versioned(folder / MANIFEST, _FORMAT, _VERSION, asdict(self))

    @staticmethod
    def read(folder: Path) -> "Manifest":
        try:
            return Manifest(**read_versioned(folder / MANIFEST, _FORMAT, _VERSION))
        except TypeError as error:
            raise UserError(f"{folder / MANIFEST} is damaged: {error}. Restore it from a copy.") from None

    def damage(self, folder: Path, names: list[str]) -> str | None:
        """What is wrong with the first of these files that differs from what was written."""
        for name in names:
            if not (folder / name).is_file():
                return f"{name} is missing"
            if summary(folder / name) != self.files[name]:
                return f"{name} differs from what was written"
        return None


def summary(file: Path) -> list[int]:
    checksum = 0
    with file.open("rb") as stream:
        while block := stream.read(2**22):
            checksum = zlib.crc32(block, checksum)
        return [stream.tell(), checksum]


def root_for(run_dir: str | Path, save_dir: str | None) -> Path:
    """Where a run with these settings keeps its checkpoints."""
    return Path(save_dir).expanduser() if save_dir else Path(run_dir).expanduser() / "checkpoints"


def note_saved(run_dir: Path, root: Path) -> None:
    if last_saved_in(run_dir) != root.absolute():
        write_whole(run_dir / _SAVED, os.fsencode(root.absolute()))


def last_saved_in(run_dir: Path) -> Path | None:
    """Where the run has put its checkpoints, if it has ever saved."""
    note = run_dir / _SAVED
    return Path(os.fsdecode(note.read_bytes())) if note.is_file() else None


def named(root: Path, step: int) -> Path:
    return root / f"step_{step:08}"


def step_of(folder: Path) -> int:
    return int(folder.name.removeprefix("step_"))


def finished(root: Path) -> list[Path]:
    """The checkpoints under `root`, newest first."""
    folders = [
        path.parent for path in root.glob(f"step_*/{MANIFEST}") if re.fullmatch(r"step_\d+", path.parent.name)
    ]
    return sorted(folders, key=step_of, reverse=True)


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
    """Delete so that an interruption never leaves something that passes for whole."""
    if not folder.exists():
        return
    try:
        folder = folder.rename(folder.with_name(f".{folder.name}.old.partial"))
    except OSError:
        (folder / MANIFEST).unlink(missing_ok=True)
    shutil.rmtree(folder)


def sweep_up(root: Path) -> None:
    """Delete what interrupted saves left behind."""
    for folder in root.glob(".*.partial"):
        shutil.rmtree(folder, ignore_errors=True)


def sync(folder: Path) -> None:
    """Make a rename survive a power cut, where the file system can."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError:
        pass
