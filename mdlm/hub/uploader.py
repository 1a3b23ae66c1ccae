"""Uploads a run's checkpoints and its final model from a thread of rank 0. Training never waits for it."""

import logging
import shutil
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from mdlm.checkpoint import folders
from mdlm.checkpoint.checksums import CHECKSUMS, WEIGHT_FILE, read_checksums
from mdlm.checkpoint.model import CONFIG
from mdlm.checkpoint.saver import CheckpointSaver
from mdlm.core.callback import Callback
from mdlm.core.hub_client import HubError, retried
from mdlm.errors import UserError
from mdlm.hub.repo import Contents, Index, Repo, is_checkpoint_file
from mdlm.interop.base import bases_of
from mdlm.interop.card import CARD, public_name
from mdlm.interop.release import write_release
from mdlm.interop.remote import place_of
from mdlm.parallel.signals import on_stop_signal

if TYPE_CHECKING:
    from mdlm.training.trainer import Trainer

log = logging.getLogger(__name__)

FILES_PER_COMMIT = 95  # the Hub advises under 100, and each commit also has the run's files and the index
_RETRY_AFTER = 600  # seconds before a failed upload is taken up again, unless a save comes sooner
_FINAL_PATIENCE = 2 * 3600  # seconds for which a finished run waits out a rate limit


@dataclass
class _Upload:
    step: int
    files: dict[str, Path]  # by their name in the repo. The last one makes the upload count.
    score: folders.Score | None = None  # None for the final model
    sent: int = 0


class Throttle:
    """Allows a burst of 20 commits and then one a minute, since the Hub has been seen to allow 128 an hour."""

    def __init__(self) -> None:
        self.due = 0.0  # when the next commit would be due, had none been made early

    def delay(self, now: float) -> float:
        """Count a commit, and return the seconds to wait before the next."""
        self.due = max(self.due, now) + 60
        return max(0, self.due - 20 * 60 - now)


class Uploader(Callback):
    """Sends the newest checkpoint that the saver keeps and the repo lacks, so a slow link builds no queue."""

    def __init__(self, repo: Repo, run_dir: Path, saver: CheckpointSaver) -> None:
        self.repo = repo
        self.run_dir = run_dir
        self.saver = saver
        self.run_id = saver.description.settings[folders.RUN_ID]
        self.release = run_dir / ".release"  # the final model's export, while it is being uploaded
        self.wake = threading.Event()
        self.closing = threading.Event()
        self.checkpoint: _Upload | None = None
        self.model: _Upload | None = None
        self.is_trained = False
        self.failure: str | None = None
        self.has_stale_files = True  # an earlier start may have left some

    @contextmanager
    def in_background(self) -> Iterator[None]:
        """Upload while the block runs, and wait for the rest at its end. Only a missing final model is an error."""
        from huggingface_hub.utils import disable_progress_bars

        disable_progress_bars()  # they would be drawn over training's
        self.saver.on_saved.append(self.wake.set)
        self.wake.set()  # for what an earlier start left unsent
        thread = threading.Thread(target=self._work, name="upload", daemon=True)
        thread.start()
        try:
            yield
        except Exception:
            self._finish(thread, required=False)  # the machine may go with the run
            raise
        self._finish(thread, required=self.is_trained)

    @contextmanager
    def running(self, trainer: "Trainer") -> Iterator[None]:
        yield
        if trainer.stopped_by:
            return
        self.is_trained = True
        folder = self.run_dir / "model"
        shutil.rmtree(self.release, ignore_errors=True)
        try:
            model = self.saver.description.model
            if not (
                model.adapter and model.base and public_name(model.base.name)
            ):  # others can load that as it is
                write_release(folder, self.release, torch.float32, bases=bases_of(folder))
                folder = self.release
        except UserError as error:
            log.warning(f"The model is uploaded without a card and without code for transformers: {error}")
        names = sorted([*read_checksums(folder), CHECKSUMS], key=lambda name: name == CONFIG)
        self.model = _Upload(trainer.last_step, {name: folder / name for name in names})
        self.wake.set()

    def _finish(self, thread: threading.Thread, required: bool) -> None:
        log.info(f"Waiting for the uploads to {self.repo.id}")
        with on_stop_signal(lambda: log.info("Still uploading. To give up, press Ctrl-C twice.")):
            self.closing.set()
            self.wake.set()
            thread.join()
        self._unpin()
        self.saver.prune()
        shutil.rmtree(self.release, ignore_errors=True)
        if self.failure:
            message = f"{self.failure} Nothing is lost: `mdlm train run_dir={self.run_dir}` uploads the rest."
            if required:
                raise UserError(f"Training is done, but: {message}")
            log.warning(message)
        elif required:
            log.info(f"The model is at {self.repo.api.endpoint}/{self.repo.id}")

    def _work(self) -> None:
        what = f"Uploading to {self.repo.id}"
        throttle = Throttle()
        is_last_round = False
        while not is_last_round:
            self.wake.wait(_RETRY_AFTER if self.failure else None)
            self.wake.clear()
            is_last_round = self.closing.is_set()
            try:
                while retried(what, self._commit_next, patience=_FINAL_PATIENCE if self.is_trained else 0):
                    self.closing.wait(throttle.delay(time.monotonic()))
                self.failure = None
            except Exception as error:  # another library's text may hold a signed address
                unexpected = f"{what} met a {type(error).__name__}."
                self.failure = str(error) if isinstance(error, UserError) else unexpected
                self._unpin()
                if not self.closing.is_set():
                    log.warning(f"{self.failure} Training goes on, and the upload will be tried again.")

    def _commit_next(self) -> bool:
        """Make one commit, or return False if the repo is up to date. It reads the repo first, so it can be retried."""
        if not self.model and not folders.finished(self.saver.root):
            return False
        contents = self.repo.contents()
        self.repo.refuse_others(contents, self.run_id)
        self._free_storage()
        index = replace(contents.index, run_id=self.run_id)
        upload = self.model or self._next_checkpoint(index.scores)
        if not upload:
            old = self._old_files(contents, index)
            if old:
                self._commit(contents, index, {}, old, "Delete old checkpoints")
            return bool(old)

        add = dict(list(upload.files.items())[upload.sent :][:FILES_PER_COMMIT])
        sent = upload.sent + len(add)
        message = f"{'Checkpoint' if upload.score else 'Model'} of step {upload.step}"
        delete = []
        if sent < len(upload.files):
            message += ", in part"
        elif upload.score:
            scores = index.scores | {upload.step: upload.score}
            index = index.with_scores({step: scores[step] for step in sorted(self.saver.kept_steps(scores))})
        else:
            index = replace(index, model_step=upload.step)
            delete = [
                name for name in contents.files if WEIGHT_FILE.fullmatch(name) and name not in upload.files
            ]
        if CARD in add and self.repo.has_users_card(contents):
            del add[CARD]
        self._commit(contents, index, add, delete + self._old_files(contents, index), message)
        upload.sent = sent
        if upload is self.model and sent == len(upload.files):
            self.model = None
        return True

    def _commit(
        self, contents: Contents, index: Index, add: dict[str, Path], delete: list[str], message: str
    ) -> None:
        self.has_stale_files = True
        self.repo.commit(contents, index, add, delete[: FILES_PER_COMMIT - len(add)], self.run_dir, message)

    def _next_checkpoint(self, uploaded: dict[int, folders.Score]) -> _Upload | None:
        """Return the checkpoint that is under way, or else choose one and pin it against pruning."""
        current = self.checkpoint
        if current and current.sent < len(current.files) and current.step not in uploaded:
            return current
        self._unpin()
        with self.saver.pruning:
            own = {}
            for folder in folders.finished(self.saver.root):
                if (manifest := folders.Manifest.try_read(folder)) and manifest.run_id == self.run_id:
                    own[folders.step_of(folder)] = manifest
            scores = uploaded | {step: manifest.score for step, manifest in own.items()}
            if missing := self.saver.kept_steps(scores) - uploaded.keys():
                step = self.saver.pinned = max(missing)
                folder = folders.named(self.saver.root, step)
                files = {
                    f"{place_of(step)}/{name}": folder / name for name in [*own[step].files, folders.MANIFEST]
                }
                self.checkpoint = _Upload(step, files, own[step].score)
        return self.checkpoint

    def _unpin(self) -> None:
        self.checkpoint = None
        self.saver.pinned = None

    def _old_files(self, contents: Contents, index: Index) -> list[str]:
        """Return the repo's files of checkpoints that are neither kept nor under way, manifests first."""
        steps = [*index.checkpoints, self.checkpoint.step] if self.checkpoint else index.checkpoints
        kept = tuple(f"{place_of(step)}/" for step in steps)
        old = [name for name in contents.files if is_checkpoint_file(name) and not name.startswith(kept)]
        return sorted(old, key=lambda name: not name.endswith(folders.MANIFEST))

    def _free_storage(self) -> None:
        if not self.has_stale_files:
            return
        self.has_stale_files = False
        try:
            retried(
                f"Freeing the storage of old checkpoints in {self.repo.id}", self.repo.free_storage, tries=3
            )
        except HubError as error:
            log.warning(f"{error} It will be tried again after the next upload.")
