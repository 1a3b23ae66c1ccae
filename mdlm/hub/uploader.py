"""The thread that keeps a repo up with a run's checkpoints. Training never waits for it, or hears of its failures."""

import logging
import shutil
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from mdlm.checkpoint import folders
from mdlm.checkpoint.checksums import CHECKSUMS, WEIGHT_FILE, read_checksums
from mdlm.checkpoint.model import CONFIG
from mdlm.checkpoint.saver import kept_steps
from mdlm.config.settings import SaveSettings
from mdlm.core.hub_client import HubError, retried
from mdlm.errors import UserError
from mdlm.hub.repo import RECORD, Contents, Repo, is_own_file
from mdlm.interop.release import CARD
from mdlm.interop.remote import place_of

log = logging.getLogger(__name__)

_REST = 600  # seconds before a failed upload is taken up again, unless a save comes sooner
# The Hub advises under 100 files a commit, and has been seen to allow 128 commits an hour.
_FILES_A_COMMIT = 95  # beside the run's record and the index
_BURST, _SECONDS_A_COMMIT = 20, 60
_FINAL_PATIENCE = 2 * 3600  # seconds for which a finished run waits out a rate limit


@dataclass
class _Upload:
    step: int
    files: dict[str, Path]  # those that are left, by their name in the repo. The last one makes it count.
    score: folders.Score | None = None  # None for the final model


class Uploader:
    """It has no queue. Each time, it sends the newest checkpoint that `save` keeps and the repo lacks, so on a
    slow link some are passed over, and at most one is held back from being deleted."""

    def __init__(
        self, repo: Repo, run_id: str, run_dir: Path, save: SaveSettings, validation: str | None
    ) -> None:
        from huggingface_hub.utils import disable_progress_bars

        disable_progress_bars()  # they would be drawn over training's
        self.repo, self.run_id, self.run_dir, self.save, self.validation = (
            repo,
            run_id,
            run_dir,
            save,
            validation,
        )
        self.root = folders.root_for(run_dir, save.dir)
        self.lock, self.wake, self.closing = threading.Lock(), threading.Event(), threading.Event()
        self.checkpoint: _Upload | None = None
        self.model: _Upload | None = None
        self.patience = 0
        self.failure: str | None = None
        self.has_stale_files = True  # an earlier start may have left some
        self.next_commit = 0.0  # when it would be due, had none been made early
        self.thread = threading.Thread(target=self._work, name="upload", daemon=True)
        self.thread.start()
        self.wake.set()  # for what an earlier start left unsent

    @contextmanager
    def after_save(self) -> Iterator[Path | None]:
        """Gives the checkpoint that is being read. Until the block ends, any other may be deleted."""
        with self.lock:
            yield folders.named(self.root, self.checkpoint.step) if self.checkpoint else None
        self.wake.set()

    def add_model(self, folder: Path, step: int) -> None:
        """The files that were written to `folder` will stand at the repo's root."""
        names = sorted([*read_checksums(folder), CHECKSUMS], key=lambda name: name == CONFIG)
        self.patience = _FINAL_PATIENCE
        self.model = _Upload(step, {name: folder / name for name in names})
        self.wake.set()

    def finish(self) -> str | None:
        """Wait for all that is left. Returns why some of it is not in the repo, if so."""
        self.closing.set()
        self.wake.set()
        self.thread.join()
        self.checkpoint = None
        return self.failure

    def _work(self) -> None:
        last = False
        while not last:
            self.wake.wait(_REST if self.failure else None)
            self.wake.clear()
            last = self.closing.is_set()
            try:
                while retried(f"Uploading to {self.repo.id}", self._commit_next, patience=self.patience):
                    self._throttle()
                self.failure = None
            except Exception as error:
                known = isinstance(error, UserError)
                self.failure = (
                    str(error) if known else f"Uploading to {self.repo.id} met a {type(error).__name__}."
                )
                self.checkpoint = None
                if not self.closing.is_set():
                    log.warning(f"{self.failure} Training goes on, and the upload will be tried again.")

    def _throttle(self) -> None:
        """After a burst, commit once a minute, so that the hour's allowance has room for the run's end."""
        now = time.monotonic()
        self.next_commit = max(self.next_commit, now) + _SECONDS_A_COMMIT
        self.closing.wait(max(0, self.next_commit - _BURST * _SECONDS_A_COMMIT - now))

    def _commit_next(self) -> bool:
        """Make one commit. Return False if there was nothing to send."""
        if not self.model and not folders.finished(self.root):
            return False
        contents = self.repo.contents()
        self.repo.refuse_others(contents, self.run_id)
        self._free_storage()
        upload = self.model or self._next_checkpoint(contents)
        index = replace(contents.index, run_id=self.run_id)
        add: dict[str, Path] = {}
        delete: list[str] = []
        message = "Delete old checkpoints"
        if upload:
            add = dict(list(upload.files.items())[:_FILES_A_COMMIT])
            message = f"{'Checkpoint' if upload.score else 'Model'} of step {upload.step}"
            if upload.score is None and CARD in contents.files and not self.repo.has_our_card(contents):
                add.pop(CARD, None)
            if len(upload.files) > _FILES_A_COMMIT:
                message += ", in part"
            elif upload.score:
                index = index.with_scores(self._kept(index.scores | {upload.step: upload.score}))
            else:
                index = replace(index, model_step=upload.step)
                ours = read_checksums(add[CONFIG].parent)
                delete = [name for name in contents.files if WEIGHT_FILE.fullmatch(name) and name not in ours]
        steps = [*index.checkpoints, *([self.checkpoint.step] if self.checkpoint else [])]
        kept = tuple(f"{place_of(step)}/" for step in steps)
        old = [name for name in contents.files if is_own_file(name) and not name.startswith(kept)]
        delete += sorted(old, key=lambda name: not name.endswith(folders.MANIFEST))
        if not upload and not delete:
            return False
        self.has_stale_files = True
        with self._record() as record:
            self.repo.commit(contents, index, add | record, delete[: _FILES_A_COMMIT - len(add)], message)
        if upload:
            upload.files = dict(list(upload.files.items())[_FILES_A_COMMIT:])
        if self.model and not self.model.files:
            self.model = None
        return True

    def _next_checkpoint(self, contents: Contents) -> _Upload | None:
        there = contents.index.scores
        with self.lock:
            if self.checkpoint and self.checkpoint.files and self.checkpoint.step not in there:
                return self.checkpoint
            self.checkpoint = None
            here = self._own_checkpoints()
            scores = there | {step: manifest.score for step, manifest in here.items()}
            if wanted := self._kept(scores).keys() - there.keys():
                step = max(wanted)
                names = [*here[step].files, folders.MANIFEST]
                files = {f"{place_of(step)}/{name}": folders.named(self.root, step) / name for name in names}
                self.checkpoint = _Upload(step, files, here[step].score)
            return self.checkpoint

    def _free_storage(self) -> None:
        if self.has_stale_files:
            self.has_stale_files = False
            try:
                retried(
                    f"Freeing the storage of old checkpoints in {self.repo.id}",
                    self.repo.free_storage,
                    tries=3,
                )
            except HubError as error:
                log.warning(f"{error} It will be tried again after the next upload.")

    @contextmanager
    def _record(self) -> Iterator[dict[str, Path]]:
        """Yield copies, since training goes on appending to the metrics."""
        with tempfile.TemporaryDirectory() as folder:
            names = [name for name in RECORD if (self.run_dir / name).exists()]
            yield {f"run/{name}": shutil.copyfile(self.run_dir / name, Path(folder, name)) for name in names}

    def _own_checkpoints(self) -> dict[int, folders.Manifest]:
        manifests = {}
        for folder in folders.finished(self.root):
            with suppress(UserError):
                if (manifest := folders.Manifest.read(folder)).run_id == self.run_id:
                    manifests[folders.step_of(folder)] = manifest
        return manifests

    def _kept(self, scores: dict[int, folders.Score]) -> dict[int, folders.Score]:
        return {step: scores[step] for step in sorted(kept_steps(self.save, scores, self.validation))}
