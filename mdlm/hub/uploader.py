"""The thread that keeps a repo up with a run's checkpoints. Training never waits for it, or hears of its failures."""

import logging
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from mdlm.checkpoint import folders
from mdlm.checkpoint.release import CARD
from mdlm.checkpoint.remote import checkpoint_steps, place_of
from mdlm.checkpoint.saver import SaveSettings
from mdlm.errors import UserError
from mdlm.hub.repo import RECORD, Contents, Index, Repo
from mdlm.hub_client import retried

log = logging.getLogger(__name__)

_REST = 600  # seconds before a failed upload is taken up again, unless a save comes sooner


class Uploader:
    """It has no queue. Each time, it sends the newest checkpoint that `save` keeps and the repo lacks, so on a
    slow link some are passed over, and at most one is held back from being deleted."""

    def __init__(self, repo: Repo, run_id: str, run_dir: Path, save: SaveSettings) -> None:
        from huggingface_hub.utils import disable_progress_bars

        disable_progress_bars()  # they would be drawn over training's
        self.repo, self.run_id, self.run_dir, self.save = repo, run_id, run_dir, save
        self.root = folders.root_for(run_dir, save.dir)
        self.lock, self.wake = threading.Lock(), threading.Event()
        self.reading: Path | None = None
        self.model: tuple[Path, int] | None = None
        self.failure: str | None = None
        self.closing = False
        self.thread = threading.Thread(target=self._work, name="upload", daemon=True)
        self.thread.start()
        self.wake.set()  # for what an earlier start left unsent

    @contextmanager
    def after_save(self) -> Iterator[Path | None]:
        """Gives the checkpoint that is being read. Until the block ends, any other may be deleted."""
        with self.lock:
            yield self.reading
        self.wake.set()

    def add_model(self, folder: Path, step: int) -> None:
        """The files at the top of `folder` will stand at the repo's root."""
        self.model = folder, step
        self.wake.set()

    def finish(self) -> str | None:
        """Wait for all that is left. Returns why some of it is not in the repo, if so."""
        self.closing = True
        self.wake.set()
        self.thread.join()
        return self.failure

    def _work(self) -> None:
        last = False
        while not last:
            self.wake.wait(_REST if self.failure else None)
            self.wake.clear()
            last = self.closing
            try:
                while retried(f"Uploading to {self.repo.id}", self._send_next):
                    pass
                self.failure = None
            except Exception as error:
                known = isinstance(error, UserError)
                self.failure = (
                    str(error) if known else f"Uploading to {self.repo.id} met a {type(error).__name__}."
                )
                if not self.closing:
                    log.warning(f"{self.failure} Training goes on, and the upload will be tried again.")

    def _send_next(self) -> bool:
        """False if there was nothing to send."""
        if not self.model and not folders.finished(self.root):
            return False
        contents = self.repo.contents()
        self.repo.refuse_others(contents, self.run_id)
        index = replace(contents.index, run_id=self.run_id)
        if self.model:
            self._send_model(contents, index, *self.model)
            self.model = None
            return True
        try:
            with self.lock:
                here = self._own_checkpoints()
                if not (wanted := self._kept(index.checkpoints | here).keys() - index.checkpoints.keys()):
                    return False
                step = max(wanted)
                self.reading = folder = folders.named(self.root, step)
            kept = self._kept(index.checkpoints | {step: here[step]})
            self._send_checkpoint(contents, replace(index, checkpoints=kept), folder)
            return True
        finally:
            self.reading = None

    def _send_checkpoint(self, contents: Contents, index: Index, folder: Path) -> None:
        step = folders.step_of(folder)
        files = {
            f"{place_of(step)}/{file.relative_to(folder).as_posix()}": file
            for file in folder.rglob("*")
            if file.is_file()
        }
        gone = {*checkpoint_steps(contents.files)} - index.checkpoints.keys() | {step}
        stale = [name for name in contents.files if name.startswith(tuple(f"{place_of(s)}/" for s in gone))]
        self.repo.commit(contents, index, files | self._record(), stale, f"Checkpoint of step {step}")

    def _send_model(self, contents: Contents, index: Index, folder: Path, step: int) -> None:
        files = {file.name: file for file in folder.glob("[!.]*") if file.is_file()}
        if index.model_step is None and CARD in contents.files:  # the owner wrote that one
            files.pop(CARD, None)
        stale = [
            name
            for name in contents.files
            if re.fullmatch(r"model(-\d+)?\.safetensors(\.index\.json)?", name)
        ]
        index = replace(index, model_step=step)
        self.repo.commit(contents, index, files | self._record(), stale, f"Model of step {step}")

    def _record(self) -> dict[str, bytes]:
        """Read at once, since training goes on appending to it."""
        files = [self.run_dir / name for name in RECORD]
        return {f"run/{file.name}": file.read_bytes() for file in files if file.exists()}

    def _own_checkpoints(self) -> dict[int, float | None]:
        bounds = {}
        for folder in folders.finished(self.root):
            with suppress(UserError):
                manifest = folders.Manifest.read(folder)
                if manifest.run_id == self.run_id:
                    bounds[folders.step_of(folder)] = manifest.nelbo
        return bounds

    def _kept(self, bounds: dict[int, float | None]) -> dict[int, float | None]:
        return {step: bounds[step] for step in sorted(self.save.kept(bounds))}
