"""What `hub.repo_id` adds to a run. Only rank 0 talks to the Hub, since it sees every rank's files."""

import logging
import shutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from mdlm.checkpoint.folders import RUN_ID, Manifest, step_of
from mdlm.checkpoint.run_record import RunRecord
from mdlm.config.settings import HubSettings, SaveSettings
from mdlm.core.callback import Callback
from mdlm.core.hub_client import HubError, Unreachable, retried
from mdlm.errors import UserError
from mdlm.hub.repo import Repo
from mdlm.hub.uploader import Uploader
from mdlm.interop.release import write_release
from mdlm.parallel import cluster, world
from mdlm.parallel.signals import on_stop_signal

if TYPE_CHECKING:
    from mdlm.training.trainer import Trainer

log = logging.getLogger(__name__)

_RELEASE = ".release"  # in the run folder, while the final model is being uploaded
_WITHOUT = "To train without the Hub, set hub.repo_id=null."


def stored_settings(settings: HubSettings, dry_run: bool) -> dict[str, Any] | None:
    """Check that the repo can be written, and return the settings of its newest checkpoint.

    Every rank calls it, and fails as the first does.
    """
    refusal, found = None, None
    if settings.repo_id and cluster.is_first_task():
        try:
            Repo(settings).check_access(create=not dry_run)
            found = Repo(settings).newest_settings()
        except HubError as error:
            refusal = f"{error} {_WITHOUT}"
    if refusal := world.broadcast(refusal):
        raise UserError(refusal)
    return world.broadcast(found)


class Uploads(Callback):
    """Those of a run with no repo, and of every rank but the first: none."""

    def stored_run_id(self) -> str | None:
        return None

    def catch_up(self, own: Path | None, root: Path, vet: Callable[[Manifest, str], None]) -> Path | None:
        """The checkpoint to continue from: `own`, or a later one that `vet` did not refuse."""
        return own

    def in_background(
        self, run_id: str, save: SaveSettings, validation: str | None, prune: Callable[[], None]
    ) -> AbstractContextManager[None]:
        """Uploads go on during the block, and are waited for at its end. `prune` then deletes what was spared."""
        return nullcontext()

    def after_save(self) -> AbstractContextManager[Path | None]:
        return nullcontext()


class HubUploads(Uploads):
    def __init__(self, settings: HubSettings, run_dir: Path) -> None:
        self.repo, self.run_dir, self.has_model = Repo(settings), run_dir, False

    def stored_run_id(self) -> str | None:
        return (self.repo.newest_settings() or {}).get(RUN_ID)

    def catch_up(self, own: Path | None, root: Path, vet: Callable[[Manifest, str], None]) -> Path | None:
        try:
            return self._catch_up(own, root, vet)
        except HubError as error:
            if not own or not isinstance(error, Unreachable):
                raise UserError(f"{error} {_WITHOUT}") from None
            log.warning(f"{error} Continuing from {own}; uploads will be tried as the run saves.")
            return own

    def _catch_up(self, own: Path | None, root: Path, vet: Callable[[Manifest, str], None]) -> Path | None:
        contents = self.repo.open()
        self.repo.refuse_others(contents, self._run_id(own))
        later = [step for step in contents.index.checkpoints if not own or step > step_of(own)]
        for step in sorted(later, reverse=True):
            if manifest := self.repo.manifest(contents, step):
                vet(manifest, self.repo.id)
                if folder := self.repo.fetch(contents, step, self.run_dir, root):
                    return folder
        if later and not own:
            raise HubError(
                f"Every checkpoint in {self.repo.id} is damaged. Name a new hub.repo_id to start again."
            )
        if own and not (self.run_dir / "metrics.jsonl").exists():  # only save.dir outlived the last machine
            self.repo.fetch_record(contents, self.run_dir)
        return own

    def _run_id(self, own: Path | None) -> str | None:
        record = RunRecord.read(self.run_dir)
        if own:
            return Manifest.read(own).run_id
        return record.id if record.has_saved else None

    @contextmanager
    def in_background(
        self, run_id: str, save: SaveSettings, validation: str | None, prune: Callable[[], None]
    ) -> Iterator[None]:
        self.uploader = Uploader(self.repo, run_id, self.run_dir, save, validation)
        try:
            yield
        except Exception:
            self._finish(prune)  # the machine may go with the run
            raise
        self._finish(prune, required=self.has_model)

    def after_save(self) -> AbstractContextManager[Path | None]:
        return self.uploader.after_save()

    @contextmanager
    def running(self, trainer: "Trainer") -> Iterator[None]:
        yield
        if trainer.stopped_by is None:
            self._add_model(self.run_dir / "model", trainer.last_step)

    def _add_model(self, folder: Path, step: int) -> None:
        self.has_model = True
        shutil.rmtree(self.run_dir / _RELEASE, ignore_errors=True)
        try:
            write_release(folder, release := self.run_dir / _RELEASE, torch.float32)
        except UserError as error:
            log.warning(f"The model is uploaded without a card and without code for transformers: {error}")
            release = folder
        self.uploader.add_model(release, step)

    def _finish(self, prune: Callable[[], None], required: bool = False) -> None:
        log.info(f"Waiting for the uploads to {self.repo.id}")
        with on_stop_signal(lambda: log.info("Still uploading. To give up, press Ctrl-C twice.")):
            failure = self.uploader.finish()
        prune()
        shutil.rmtree(self.run_dir / _RELEASE, ignore_errors=True)
        if failure:
            message = f"{failure} Nothing is lost: `mdlm train run_dir={self.run_dir}` uploads the rest."
            if required:
                raise UserError(f"Training is done, but: {message}")
            log.warning(message)
        elif required:
            log.info(f"The model is at {self.repo.api.endpoint}/{self.repo.id}")


class PlannedUploads(HubUploads):
    """A dry run's: it refuses the same repos, and neither creates one nor downloads a checkpoint."""

    def catch_up(self, own: Path | None, root: Path, vet: Callable[[Manifest, str], None]) -> Path | None:
        self.repo.check_access(create=False)
        with suppress(Unreachable):
            if self.repo.exists():
                contents = retried(f"Reading {self.repo.id}", self.repo.contents, tries=1)
                self.repo.refuse_others(contents, self._run_id(own))
                newest = max(contents.index.checkpoints, default=0)
                if newest > (step_of(own) if own else 0) and (
                    manifest := self.repo.manifest(contents, newest)
                ):
                    vet(manifest, self.repo.id)
        return own
