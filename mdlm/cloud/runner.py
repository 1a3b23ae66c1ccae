"""What runs inside a job: `mdlm train`, stopped before the timeout, with its run folder kept in the bucket.

The run folder itself is on the local disk, since a mounted bucket may not allow appending to a file.
"""

import argparse
import filecmp
import functools
import logging
import math
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from mdlm.checkpoint import folders
from mdlm.cloud.wheel import files_under
from mdlm.core import console
from mdlm.core.hub_client import HubError, retried
from mdlm.errors import UNFINISHED
from mdlm.parallel.signals import on_stop_signal

log = logging.getLogger("mdlm.cloud.runner")

_LOOK_SECONDS, _COPY_SECONDS = 5, 300
_CONFIRM_SECONDS = 600

Listing = Callable[
    [], dict[str, Any]
]  # asks the Hub for the files of the run's folder in the bucket, by name


class Keeper:
    """Copies a run folder's files to the bucket as they change."""

    def __init__(self, run_dir: Path, stored: Path, listing: Listing | None) -> None:
        self.run_dir, self.stored, self.root, self.listing = run_dir, stored, stored / "checkpoints", listing
        for file in self._files(stored):
            if file.relative_to(stored).parts[0] not in ("checkpoints", "model", "wandb"):
                _copy(file, run_dir / file.relative_to(stored))
        self.outdated: dict[str, str] = {}  # by name, the bucket's hashes of an earlier model's files
        self.copied = {file: file.stat().st_mtime_ns for file in self._files(run_dir)}
        self.saves: list[Path] = []
        self.due = 0.0

    def copy_if_due(self) -> None:
        """At each new checkpoint, so that the metrics reach as far as it does, and now and then."""
        try:
            if (saves := folders.finished(self.root)) != self.saves or time.monotonic() > self.due:
                self.saves, self.due = saves, time.monotonic() + _COPY_SECONDS
                self.copy()
        except OSError as error:
            log.warning(f"The run folder could not be copied to the bucket: {error.strerror}.")

    def copy(self) -> None:
        # run.json tells a run's folder from a stranger's, and config.json a whole model from a part.
        order = {"run.json": -1, "config.json": 1}
        for file in sorted(self._files(self.run_dir), key=lambda file: order.get(file.name, 0)):
            if (changed := file.stat().st_mtime_ns) != self.copied.get(file):
                name = file.relative_to(self.run_dir).as_posix()
                self._note_if_outdated(name)
                _copy(file, self.stored / name)
                self.copied[file] = changed

    def confirm(self) -> str | None:
        """Wait until the Hub lists what was written to the mount, which drops what it has not sent by the job's end.

        Return the name of a file that did not arrive, if any.
        """
        assert self.listing
        sizes = {
            file.relative_to(self.stored).as_posix(): file.stat().st_size for file in self._files(self.stored)
        }
        missing = None
        for _ in range(math.ceil(_CONFIRM_SECONDS / _LOOK_SECONDS)):
            listed = self.listing()
            arrived = {
                name
                for name, file in listed.items()
                if file.size == sizes.get(name) and file.xet_hash != self.outdated.get(name)
            }
            if not (missing := min(sizes.keys() - arrived, default=None)):
                break
            time.sleep(_LOOK_SECONDS)
        return missing

    def _note_if_outdated(self, name: str) -> None:
        """A longer run's model has the size of the earlier one's, so only its hash tells that it has arrived."""
        old, new = self.stored / name, self.run_dir / name
        is_replaced = name.startswith("model/") and old.exists() and not filecmp.cmp(old, new, shallow=False)
        if self.listing and is_replaced and name not in self.outdated:
            with suppress(HubError, KeyError):
                self.outdated[name] = self.listing()[name].xet_hash

    @staticmethod
    def _files(folder: Path) -> list[Path]:
        """wandb's logs may hold secrets, and its links lead to files that are listed anyway."""
        files = [*files_under(folder), *folder.glob(".written")]
        wandb = folder / "wandb"
        return [
            file
            for file in files
            if wandb not in file.parents or not (file.suffix == ".log" or "latest-run" in file.parts)
        ]


def _list_bucket(bucket_id: str, folder: str) -> dict[str, Any]:
    from huggingface_hub import HfApi

    def files() -> dict[str, Any]:
        tree = HfApi(token=True).list_bucket_tree(bucket_id, folder, recursive=True)
        inside = [entry for entry in tree if entry.type == "file" and entry.path.startswith(f"{folder}/")]
        return {entry.path.removeprefix(f"{folder}/"): entry for entry in inside}

    return retried(f"Listing the bucket {bucket_id}", files)


def run(
    bundle: Path,
    name: str,
    bucket: Path | None,
    stop_after: float,
    arguments: list[str],
    work: Path,
    bucket_id: str | None = None,
) -> int:
    deadline, run_dir = time.monotonic() + stop_after, work / "runs" / name
    for file in filter(Path.is_file, bundle.rglob("*")):
        _copy(file, work / file.relative_to(bundle))
    listing = functools.partial(_list_bucket, bucket_id, name) if bucket_id else None
    keeper = Keeper(run_dir, bucket / name, listing) if bucket else None
    line = [sys.executable, "-m", "mdlm.train", *arguments, f"run_dir=runs/{name}"]
    train = subprocess.Popen(line + ([f"save.dir={keeper.root}"] if keeper else []), cwd=work)
    late = False
    with on_stop_signal(train.terminate):
        while train.returncode is None:
            with suppress(subprocess.TimeoutExpired):
                train.wait(_LOOK_SECONDS)
            if train.returncode is None and not late and (late := time.monotonic() > deadline):
                log.info("The job's timeout is near, so training saves and stops.")
                train.terminate()
            if keeper:
                keeper.copy_if_due()
        if keeper:
            keeper.copy()
        try:
            if keeper and listing and (missing := keeper.confirm()):
                raise HubError(f"{missing} did not reach the bucket {bucket_id} in {_CONFIRM_SECONDS} s.")
        except HubError as error:
            console.error(f"{error} Repeat the mdlm jobs command to continue from what is there.")
            return 1
    has_model = (run_dir / "model" / "config.json").exists()
    if train.returncode in (UNFINISHED, -signal.SIGTERM) or (train.returncode == 0 and not has_model):
        console.error("The run has not reached its last step. Repeat the mdlm jobs command to continue it.")
        return UNFINISHED
    return train.returncode if train.returncode >= 0 else 128 - train.returncode


def _copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, target)


def main(words: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument(
        "--bundle", type=Path, required=True, help="the working folder starts as a copy of it"
    )
    parser.add_argument("--run", required=True, help="the run's folder in the bucket")
    parser.add_argument("--bucket", type=Path)
    parser.add_argument("--bucket-id", help="OWNER/NAME of the bucket that is mounted there")
    parser.add_argument("--stop-after", type=float, required=True, help="seconds")
    given, arguments = parser.parse_known_args(words)
    console.start_logging()
    with tempfile.TemporaryDirectory(prefix="mdlm-job-") as work:
        return run(
            given.bundle, given.run, given.bucket, given.stop_after, arguments, Path(work), given.bucket_id
        )


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
