"""Continues a run from the checkpoints in its `hub.repo_id`. Only rank 0 talks to the Hub."""

import logging
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from mdlm.checkpoint.folders import Manifest, step_of
from mdlm.checkpoint.run_record import RunRecord
from mdlm.config.settings import HubSettings
from mdlm.core.hub_client import HubError, Unreachable, retried
from mdlm.core.metrics import METRICS
from mdlm.errors import UserError
from mdlm.hub.repo import Contents, Repo
from mdlm.parallel import cluster, world

log = logging.getLogger(__name__)

Vet = Callable[[Manifest, str], None]  # refuses a checkpoint of the named repo, before it is downloaded
_WITHOUT = "To train without the Hub, set hub.repo_id=null."


def stored_settings(settings: HubSettings, dry_run: bool) -> dict[str, Any] | None:
    """Check that the repo can be written, and return the settings of its newest checkpoint. Every rank calls it."""
    found: dict[str, Any] | str | None = None
    if settings.repo_id and cluster.is_first_task():
        repo = Repo(settings)
        try:
            repo.check_access(create=not dry_run)
            found = repo.newest_settings()
        except HubError as error:
            found = f"{error} {_WITHOUT}"
    found = world.broadcast(found)
    if isinstance(found, str):
        raise UserError(found)
    return found


def catch_up(repo: Repo, run_dir: Path, root: Path, own: Path | None, vet: Vet) -> Path | None:
    """Return the checkpoint to continue from: `own`, or a later one that is downloaded into `root`."""
    try:
        contents = repo.open()
        later = _later_steps(repo, contents, run_dir, own)
        for step in later:
            if manifest := repo.manifest(contents, step):
                vet(manifest, repo.id)
                if folder := repo.fetch(contents, step, run_dir, root):
                    return folder
        if later and not own:
            raise HubError(
                f"Every checkpoint in {repo.id} is damaged. Name a new hub.repo_id to start again."
            )
        if own and not (run_dir / METRICS).exists():  # only save.dir outlived the last machine
            repo.fetch_run_files(contents, run_dir)
    except HubError as error:
        if not own or not isinstance(error, Unreachable):
            raise UserError(f"{error} {_WITHOUT}") from None
        log.warning(f"{error} Continuing from {own}; uploads will be tried as the run saves.")
    return own


def check_catch_up(repo: Repo, run_dir: Path, own: Path | None, vet: Vet) -> None:
    """Refuse in a dry run what `catch_up` would refuse, without creating the repo or downloading a checkpoint."""
    with suppress(Unreachable):
        if repo.exists():
            contents = retried(f"Reading {repo.id}", repo.contents, tries=1)
            later = _later_steps(repo, contents, run_dir, own)
            if later and (manifest := repo.manifest(contents, later[0])):
                vet(manifest, repo.id)


def _later_steps(repo: Repo, contents: Contents, run_dir: Path, own: Path | None) -> list[int]:
    """Return the steps that the repo holds after `own`, newest first. Another run's repo is refused."""
    if own:
        run_id = Manifest.read(own).run_id
    else:
        record = RunRecord.read(run_dir)
        run_id = record.id if record.has_saved else None
    repo.refuse_others(contents, run_id)
    return sorted(
        (step for step in contents.index.checkpoints if not own or step > step_of(own)), reverse=True
    )
