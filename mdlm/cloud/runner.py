"""What runs inside a job: `mdlm train`, stopped before the timeout, with its run folder mirrored to the bucket.

The run folder itself is on the local disk, since a mounted bucket may not allow appending to a file.
"""

import argparse
import filecmp
import functools
import logging
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi

from mdlm.checkpoint import folders
from mdlm.core import console
from mdlm.core.hub_client import HubError, retried
from mdlm.errors import UNFINISHED
from mdlm.parallel.signals import on_stop_signal

log = logging.getLogger(__name__)

SOURCE = "source.zip"  # in the bundle
_POLL_SECONDS = 5
_COPY_SECONDS = 300
_CONFIRM_SECONDS = 600


class Mirror:
    """Keeps a copy of a run folder in a mounted bucket."""

    def __init__(self, run_dir: Path, mount: Path, bucket_id: str, name: str) -> None:
        self.run_dir = run_dir
        self.folder = mount / name
        self.bucket_id = bucket_id
        self.name = name
        # A longer run's model has the size of the earlier one's, so only its hash tells that it has arrived.
        self.stale_hashes: dict[str, str] = {}

    def restore(self) -> None:
        """Copy what an earlier job left, except its checkpoints, which training reads in place, and its results."""
        for name in _names(self.folder):
            if not name.startswith(("checkpoints/", "model/", "wandb/")):
                _copy(self.folder / name, self.run_dir / name)

    def update(self) -> None:
        # run.json tells a run's folder from a stranger's, and config.json a whole model from a part.
        order = {"run.json": -1, "model/config.json": 1}
        for name in sorted(_names(self.run_dir), key=lambda name: order.get(name, 0)):
            copy = self.folder / name
            if copy.exists() and filecmp.cmp(self.run_dir / name, copy, shallow=False):
                continue
            if copy.exists() and name.startswith("model/") and name not in self.stale_hashes:
                with suppress(HubError, KeyError):
                    self.stale_hashes[name] = self._listing()[name].xet_hash
            _copy(self.run_dir / name, copy)

    def follow(self, done: threading.Event) -> None:
        """Update at each new checkpoint, so that the metrics reach as far as it does, and every few minutes."""
        checkpoints: list[Path] = []
        due = 0.0
        while not done.wait(_POLL_SECONDS):
            try:
                saved = folders.finished(self.folder / "checkpoints")
                if saved != checkpoints or time.monotonic() > due:
                    checkpoints = saved
                    due = time.monotonic() + _COPY_SECONDS
                    self.update()
            except OSError as error:
                log.warning(f"The run folder could not be copied to the bucket: {error.strerror}.")

    def confirm(self) -> None:
        """Wait until the Hub lists every file, since the mount drops what it has not sent when the job ends."""
        sizes = {name: (self.folder / name).stat().st_size for name in _names(self.folder)}
        for _ in range(_CONFIRM_SECONDS // _POLL_SECONDS):
            arrived = {
                name
                for name, file in self._listing().items()
                if file.size == sizes.get(name) and file.xet_hash != self.stale_hashes.get(name)
            }
            if not (missing := sizes.keys() - arrived):
                return
            time.sleep(_POLL_SECONDS)
        raise HubError(f"{min(missing)} did not reach the bucket {self.bucket_id} in {_CONFIRM_SECONDS} s.")

    def _listing(self) -> dict[str, Any]:
        ask = functools.partial(HfApi(token=True).list_bucket_tree, self.bucket_id, self.name, recursive=True)
        tree = retried(f"Listing the bucket {self.bucket_id}", lambda: list(ask()))
        return {os.path.relpath(entry.path, self.name): entry for entry in tree if entry.type == "file"}


def main(words: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--bundle", type=Path, required=True, help="the source and the local inputs")
    parser.add_argument("--run", required=True, help="the run's folder in the bucket")
    parser.add_argument("--stop-after", type=float, required=True, help="seconds")
    parser.add_argument("--bucket", type=Path, help="where the bucket is mounted")
    parser.add_argument("--bucket-id", help="its OWNER/NAME")
    flags, overrides = parser.parse_known_args(words)
    deadline = time.monotonic() + flags.stop_after
    console.start_logging()
    with tempfile.TemporaryDirectory(prefix="mdlm-job-") as folder:
        work = Path(folder)
        shutil.unpack_archive(flags.bundle / SOURCE, work)
        for file in filter(Path.is_file, flags.bundle.glob("inputs/**/*")):
            _copy(file, work / file.relative_to(flags.bundle))
        run_dir = work / "runs" / flags.run
        overrides.append(f"run_dir=runs/{flags.run}")
        try:
            if flags.bucket:
                mirror = Mirror(run_dir, flags.bucket, flags.bucket_id, flags.run)
                status = _train_mirrored(work, overrides, deadline, mirror)
            else:
                status = _train(work, overrides, deadline)
        except HubError as error:
            console.error(f"{error} Repeat the mdlm jobs command to continue from what is there.")
            return 1
        has_model = (run_dir / "model" / "config.json").exists()
    if status in (UNFINISHED, -signal.SIGTERM) or (status == 0 and not has_model):
        console.error("The run has not reached its last step. Repeat the mdlm jobs command to continue it.")
        return UNFINISHED
    return status if status >= 0 else 128 - status


def _train(work: Path, overrides: list[str], deadline: float) -> int:
    train = subprocess.Popen([sys.executable, "-m", "mdlm.train", *overrides], cwd=work)
    with on_stop_signal(train.terminate):
        try:
            return train.wait(deadline - time.monotonic())
        except subprocess.TimeoutExpired:
            log.info("The job's timeout is near, so training saves and stops.")
            train.terminate()
            return train.wait()


def _train_mirrored(work: Path, overrides: list[str], deadline: float, mirror: Mirror) -> int:
    mirror.restore()
    done = threading.Event()
    follower = threading.Thread(target=mirror.follow, args=[done], daemon=True)
    follower.start()
    with on_stop_signal(lambda: None):  # a signal after training must not cut the last copy short
        status = _train(work, [*overrides, f"save.dir={mirror.folder / 'checkpoints'}"], deadline)
        done.set()
        follower.join()
        mirror.update()
        mirror.confirm()
    return status


def files_under(path: Path) -> Iterator[Path]:
    """Yield the files at or under `path`, except hidden ones, such as .env and .git, and Python's caches."""
    if path.is_file():
        yield path
    for file in sorted(path.rglob("*")):
        is_hidden = any(part.startswith((".", "__pycache__")) for part in file.relative_to(path).parts)
        if file.is_file() and not is_hidden:
            yield file


def _names(run_dir: Path) -> list[str]:
    """List a run folder's files, except wandb's logs, which may hold secrets, and its links."""
    files = [*files_under(run_dir), *run_dir.glob(".written")]
    names = [file.relative_to(run_dir).as_posix() for file in files]
    return [name for name in names if not re.fullmatch(r"wandb/(.*\.log|latest-run/.*)", name)]


def _copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, target)
