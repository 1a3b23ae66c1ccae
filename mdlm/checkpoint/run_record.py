"""run.json, which gives a run its identity and lists its starts, and the checkpoints that belong to a run."""

import os
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from mdlm.checkpoint import folders
from mdlm.config.stored import RUN_RECORD, read_config, restore_group
from mdlm.core.outputs import read_versioned, write_versioned
from mdlm.errors import UserError

OWNER = ".owner.json"  # in a save.dir
_FORMAT = ("mdlm-run", 1)
_SAVED_IN = ".saved_in"  # release 0.1.0 noted its checkpoints' absolute path there


@dataclass
class RunRecord:
    starts: list[dict[str, Any]] = field(default_factory=list)
    id: str | None = None  # None in a folder of release 0.1.0
    has_saved: bool = False

    @staticmethod
    def read(run_dir: Path) -> "RunRecord":
        path = run_dir / RUN_RECORD
        if not path.exists():
            return RunRecord()
        record = read_versioned(path, *_FORMAT, RunRecord)
        record.has_saved |= (run_dir / _SAVED_IN).exists()
        return record

    def write(self, run_dir: Path) -> None:
        write_versioned(run_dir / RUN_RECORD, *_FORMAT, asdict(self))

    def working_folders(self, run_dir: Path) -> list[Path]:
        """Return the folders from which the run's relative paths may have been meant, the likeliest first."""
        found = [Path(start["cwd"]) for start in reversed(self.starts) if start.get("cwd")]
        typed = Path(str(read_config(run_dir).get("run_dir"))).parts
        here = run_dir.absolute().parts
        if typed and here[-len(typed) :] == typed and len(here) > len(typed):
            found.insert(0, Path(*here[: -len(typed)]))  # right even if the project was moved as a whole
        return found


def checkpoint_root(run_dir: Path) -> Path:
    """Return where the run in `run_dir` keeps its checkpoints, by its stored config."""
    save_dir = restore_group(read_config(run_dir), "save").get("dir")
    if not save_dir:
        return run_dir / "checkpoints"
    typed = Path(save_dir).expanduser()
    places = [base / typed for base in RunRecord.read(run_dir).working_folders(run_dir)]
    if (run_dir / _SAVED_IN).exists():
        places.append(Path(os.fsdecode((run_dir / _SAVED_IN).read_bytes())))
    return next((place for place in places if place.is_dir()), typed)


def own_checkpoints(run_dir: Path, root: Path) -> list[Path]:
    """Return those under `root` that the run in `run_dir` wrote, newest first, with any whose manifest is damaged."""
    record = RunRecord.read(run_dir)
    if not record.starts:
        return []
    found = folders.finished(root)
    if record.id is None:  # release 0.1.0 stored no id, so the place and the seed must tell
        is_inside = root.resolve().is_relative_to(run_dir.resolve())
        is_taken = (root / OWNER).exists() or setting(found, "seed") != read_config(run_dir).get("seed")
        return found if is_inside or not is_taken else []

    def is_own(folder: Path) -> bool:
        run_id = setting([folder], folders.RUN_ID)
        return run_id == record.id if run_id else not folders.foreign_files(folder)

    return list(filter(is_own, found))


def checkpoints_of(path: Path) -> list[Path]:
    """Return the checkpoints of a run folder or of a folder of checkpoints, newest first."""
    if not (path / RUN_RECORD).exists():
        return folders.finished(path / "checkpoints") or folders.finished(path)
    if inside := own_checkpoints(path, path / "checkpoints"):
        return inside
    with suppress(UserError):  # save.dir may come from a variable that is not set here
        return own_checkpoints(path, checkpoint_root(path))
    return []


def setting(checkpoints: list[Path], key: str) -> Any:
    """Return a setting of the first of `checkpoints` whose manifest can be read."""
    for folder in checkpoints:
        if manifest := folders.Manifest.try_read(folder):
            return manifest.settings.get(key)
    return None
