"""A run's folder. The run has an id, and reads, replaces and deletes only the files that are its own."""

import datetime
import importlib.metadata
import json
import platform
import secrets
import shutil
import subprocess
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

import mdlm
from mdlm.checkpoint import folders, run_record
from mdlm.checkpoint.checksums import set_aside
from mdlm.checkpoint.run_record import OWNER, RunRecord
from mdlm.config import environment
from mdlm.config.stored import RUN_CONFIG
from mdlm.core.locks import try_lock
from mdlm.core.metrics import METRICS, iter_metrics
from mdlm.core.outputs import write_whole, writing
from mdlm.errors import UserError

_WRITTEN = (RUN_CONFIG, METRICS, "curves.png", "model")
_PACKAGES = ("torch", "numpy", "hydra-core", "tokenizers", "safetensors")
_LOCK_PATIENCE = 3  # seconds, for the ranks of a run that has just been killed to go


def fresh_name() -> str:
    return f"runs/{datetime.datetime.now():%Y-%m-%d_%H-%M-%S}_{secrets.token_hex(2)}"


@dataclass(frozen=True)
class RunDir:
    path: Path
    root: Path  # of its checkpoints
    resume_from: Path | None = None

    @staticmethod
    def of(config: Mapping[str, Any]) -> "RunDir":
        path = Path(str(config["run_dir"])).expanduser()
        other = Path(str(config["resume_from"])).expanduser() if config["resume_from"] else None
        return RunDir(path, folders.root_for(path, config["save"]["dir"]), other)

    @property
    def model(self) -> Path:
        return self.path / "model"

    def own_checkpoints(self) -> list[Path]:
        return run_record.own_checkpoints(self.path, self.root)

    def checkpoints(self, hub_run_id: Callable[[], str | None] = lambda: None) -> list[Path]:
        """Return the checkpoints that this run continues from, newest first. Another run's are refused."""
        record = RunRecord.read(self.path)
        if not record.starts and (theirs := [name for name in _WRITTEN if (self.path / name).exists()]):
            raise UserError(
                f"run_dir={self.path} holds a {theirs[0]} that no run wrote. Name an empty or a new folder."
            )
        found = folders.finished(self.root)
        own = self.own_checkpoints()
        if found and (owner := self._living_owner()):
            raise UserError(
                f"{self.root} holds the checkpoints of the run in {owner}. Give each run its own save.dir; "
                f"to branch from that run, also add resume_from={owner}."
            )
        if own or not found:
            return own
        run_id = run_record.setting(found, folders.RUN_ID)
        if not record.has_saved and (self._takes_over() or (run_id and run_id == hub_run_id())):
            return found
        raise UserError(
            f"{self.root} holds another run's checkpoints. Give each run its own run_dir and save.dir. "
            f"If that run's folder is lost, continue it in a new run_dir by adding resume_from={self.root}."
        )

    def check_start(self, run_id: str | None, steps: range) -> None:
        """Refuse to start afresh over a saved run, or to train `steps` where someone else's folder is in the way.

        `run_id` is that of the checkpoint of its own from which the run continues, if any.
        """
        record = RunRecord.read(self.path)
        if record.has_saved and run_id is None:
            raise UserError(
                f"run_dir={self.path} has saved checkpoints in {run_record.checkpoint_root(self.path)}, but there "
                f"are none in {self.root}, and starting again would erase its record. Name their folder with "
                "save.dir, or name a new run_dir."
            )
        has_been_here = bool(record.starts or run_id) or self._takes_over()
        for folder in folders.step_folders(self.root):
            if folders.step_of(folder) not in steps:
                continue
            if its_id := run_record.setting([folder], folders.RUN_ID):
                is_ours = its_id == run_id
            else:  # an interrupted save may have left it
                is_ours = has_been_here and not folders.foreign_files(folder)
            if not is_ours:
                raise UserError(
                    f"{folder} holds files that this run did not write, and the run needs that name. "
                    "Move them, or name another run_dir or save.dir."
                )

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the run's folder and its checkpoints' against other processes."""
        places = {self.root.resolve(): "save.dir", self.path.resolve(): "run_dir"}
        with ExitStack() as held:
            for folder, key in reversed(places.items()):
                with writing(folder, key):
                    folder.mkdir(parents=True, exist_ok=True)
                    if not try_lock(folder / ".lock", held, _LOCK_PATIENCE):
                        raise UserError(
                            f"Another run is writing to {folder}. Stop it, or name another {key}."
                        )
            yield

    def record_start(
        self, run_id: str, config: Mapping[str, Any], command: list[str], first_step: int
    ) -> None:
        """run.json lists every start of the run; config.yaml is the latest one's."""
        record = RunRecord.read(self.path)
        record.has_saved |= run_record.setting(folders.finished(self.root), folders.RUN_ID) == run_id
        record.id = run_id
        versions = {name: importlib.metadata.version(name) for name in _PACKAGES}
        record.starts.append(
            {
                "time": datetime.datetime.now().astimezone().isoformat(timespec="seconds"),
                "first_step": first_step,
                "command": command,
                "cwd": str(Path.cwd()),
                "git_commit": _git_commit(),
                "versions": {"mdlm": mdlm.__version__, "python": platform.python_version()} | versions,
            }
        )
        for start in record.starts:  # release 0.1.0 stored the environment's values
            start["command"] = environment.overrides_for_storage(start["command"])
        record.write(self.path)
        self._keep_damaged_metrics()
        stored = environment.for_storage(config)
        write_whole(self.path / RUN_CONFIG, yaml.safe_dump(stored, sort_keys=False, allow_unicode=True))
        if self.root.resolve() != (self.path / "checkpoints").resolve():
            write_whole(self.root / OWNER, json.dumps({"id": run_id, "run_dir": str(self.path.resolve())}))
        folders.sweep_up(self.root)

    def record_save(self) -> None:
        record = RunRecord.read(self.path)
        if not record.has_saved:
            record.has_saved = True
            record.write(self.path)

    def record_ending(self, ending: str) -> None:
        """`ending` is finished, stopped or diverged. A start that failed or was killed has none."""
        record = RunRecord.read(self.path)
        record.starts[-1]["ending"] = ending
        record.write(self.path)

    def _keep_damaged_metrics(self) -> None:
        """The run is about to rewrite metrics.jsonl without the lines that it cannot read, so keep a copy."""
        try:
            for _ in iter_metrics(self.path, strict=True):
                pass
        except ValueError:
            shutil.copyfile(set_aside(self.path / METRICS, "old"), self.path / METRICS)

    def _owner(self) -> tuple[str, Path] | None:
        with suppress(OSError, ValueError, LookupError, TypeError):
            note = json.loads((self.root / OWNER).read_bytes())
            return note["id"], Path(note["run_dir"])
        return None

    def _living_owner(self) -> Path | None:
        """Return another folder that still holds the run which saves here, as after this one was copied from it."""
        if owner := self._owner():
            run_id, folder = owner
            with suppress(UserError, OSError):
                if folder != self.path.resolve() and RunRecord.read(folder).id == run_id:
                    return folder
        return None

    def _takes_over(self) -> bool:
        """Whether this continues a run of which only save.dir is left: the same command on a new machine, say."""
        if self.resume_from and self.resume_from.resolve() == self.root.resolve():
            return True
        owner = self._owner()
        return owner is not None and owner[1].name == self.path.resolve().name


def _git_commit() -> str | None:
    """Return the commit of this package's checkout, if it runs from one."""
    checkout = Path(mdlm.__file__).parents[1]
    if not (checkout / ".git").exists():
        return None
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
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return None
