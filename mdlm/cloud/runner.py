"""What runs inside a job: `mdlm train`, stopped before the timeout, with its run folder kept in the bucket.

The run folder itself is on the local disk, since a mounted bucket may not allow appending to a file.
"""

import argparse
import logging
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from mdlm import console
from mdlm.checkpoint import folders
from mdlm.cloud.wheel import files_under
from mdlm.parallel.signals import on_stop_signal

log = logging.getLogger("mdlm.cloud.runner")

UNFINISHED = 75  # the exit status that conventionally means "try again"
_LOOK_SECONDS, _COPY_SECONDS = 5, 300


class Keeper:
    """Copies a run folder's files to the bucket as they change."""

    def __init__(self, run_dir: Path, stored: Path) -> None:
        self.run_dir, self.stored, self.root = run_dir, stored, stored / "checkpoints"
        for file in self._files(stored):
            if file.relative_to(stored).parts[0] not in ("checkpoints", "model"):
                _copy(file, run_dir / file.relative_to(stored))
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
                _copy(file, self.stored / file.relative_to(self.run_dir))
                self.copied[file] = changed

    @staticmethod
    def _files(folder: Path) -> list[Path]:
        return [file for file in files_under(folder) if file.relative_to(folder).parts[0] != "wandb"]


def run(
    bundle: Path, name: str, bucket: Path | None, stop_after: float, arguments: list[str], work: Path
) -> int:
    deadline, run_dir = time.monotonic() + stop_after, work / "runs" / name
    for file in filter(Path.is_file, bundle.rglob("*")):
        _copy(file, work / file.relative_to(bundle))
    keeper = Keeper(run_dir, bucket / name) if bucket else None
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
    if train.returncode in (0, -signal.SIGTERM) and not (run_dir / "model" / "config.json").exists():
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
    parser.add_argument("--stop-after", type=float, required=True, help="seconds")
    given, arguments = parser.parse_known_args(words)
    console.start_logging()
    with tempfile.TemporaryDirectory(prefix="mdlm-job-") as work:
        return run(given.bundle, given.run, given.bucket, given.stop_after, arguments, Path(work))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
