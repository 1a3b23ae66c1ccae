"""From the paths and repos that TorchDiff's users type to run folders and stored models."""

import logging
import re
from argparse import Namespace
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from mdlm.checkpoint import folders
from mdlm.checkpoint.run_record import RunRecord
from mdlm.compat.cli import Keys
from mdlm.core.hub_client import Unreachable, explained, is_repo_id
from mdlm.errors import UserError
from mdlm.interop.remote import Snapshot, checkpoint_steps, is_torchdiffs
from mdlm.interop.torchdiff_files import CONTINUED, SIZES, band_in, is_its_folder, step_in

if TYPE_CHECKING:
    from mdlm.checkpoint.model import ModelConfig

log = logging.getLogger(__name__)

_SAVED = re.compile(r"(model_)?(block_\d+_)?step_\d+\.safetensors")  # on the Hub it lacks the first word


@dataclass(frozen=True)
class Checkpoint:
    path: Path  # as a command takes it
    folder: Path  # of the model in mdlm's format
    config: "ModelConfig"

    @property
    def canvas_size(self) -> int:
        return self.config.factorization.get("block_size", 0)

    def check_sizes(self, flags: Namespace) -> None:
        for flag, key in SIZES.items():
            if (given := getattr(flags, flag, None)) not in (None, self.config.model[key]):
                raise UserError(
                    f"--{flag} is {given}, and {self.path} has {self.config.model[key]}. Leave the flag out."
                )


def run_folder(checkpoint_dir: str | Path, band: int | None) -> Path:
    """Return the run's folder, which holds neither TorchDiff's own files nor another band's run."""
    folder = Path(checkpoint_dir).expanduser()
    if band is not None:
        return folder / f"block_{band}"
    taken = is_its_folder(folder) and not RunRecord.read(folder).has_saved
    return folder / CONTINUED if taken else folder


def run_repo(repo_id: str, band: int | None) -> str:
    """Return the run's Hub repo, by the same rule."""
    if band is not None:
        return f"{repo_id}-block-{band}"
    with suppress(Unreachable):  # training says so, and never uploads over another model
        if (repo := _snapshot(repo_id)) and any(_SAVED.fullmatch(Path(file).name) for file in repo.files):
            return f"{repo_id}-{CONTINUED}"
    return repo_id


def find(name: str, repo_id: str | None = None) -> Checkpoint:
    """Open a checkpoint. TorchDiff's file name for a step also finds what torchdiff-train saved at that step."""
    path = Path(name).expanduser()
    if path.suffix == ".pt":
        raise UserError(
            f"{name} is a pickle, which is never read. Name the weights: model_step_N.safetensors."
        )
    may_be_repo = is_repo_id(name) and path.suffix != ".safetensors"
    if not path.exists() and not may_be_repo:
        found = _saved_here(path) or (_on_hub(path, repo_id) if repo_id else None)
        if not found:
            raise UserError(
                f"The checkpoint {name} does not exist{f', here or in {repo_id}' if repo_id else ''}. "
                "Name a weights file, a folder or a Hub repo; the last two give their latest step."
            )
        path = found

    from mdlm.checkpoint.model import ModelConfig
    from mdlm.interop.locate import locate
    from mdlm.interop.torchdiff import NETWORK

    folder = locate(path, verify=False)
    config = ModelConfig.read(folder)
    if config.model.get("_target_") != NETWORK:
        raise UserError(f"{name} holds another network than TorchDiff's. Use it with the mdlm command.")
    return Checkpoint(path, folder, config)


def continuation(run_dir: Path, start: Checkpoint | None, first_step: int | None) -> Keys:
    """Return the keys that start the run at `start`. In TorchDiff, naming a checkpoint allows other flags."""
    root = folders.root_for(run_dir, None)
    saved = folders.finished(root)
    next_step = start.config.step + 1 if start else 1
    moved = first_step not in (None, next_step)
    is_own = start is not None and start.folder.resolve().parent in (run_dir.resolve(), root.resolve())
    if saved and (moved or (start and not is_own)):
        log.warning(f"{run_dir} continues from its own {saved[0].name}. A new --checkpoint_dir starts anew.")
    if start is None:
        return {"start_step": first_step} if moved else {}
    if saved and is_own:
        _check_newest(run_dir, start.config.step, folders.step_of(saved[0]), "name another --checkpoint_dir")
        return {"allow_changes": True}
    if not moved and is_torchdiffs(str(start.path)):
        return {"resume_from": start.path}
    if not moved and _has_state(start.path):
        return {"resume_from": start.path, "allow_changes": not saved}
    return {"init_from": start.path, "start_step": first_step or next_step}


def _has_state(path: Path) -> bool:
    """Return whether `path` has a whole training state, and not only weights."""
    if not path.exists():
        return bool((repo := _snapshot(str(path))) and checkpoint_steps(repo.files))
    return (path / folders.MANIFEST).exists() or bool(folders.finished(folders.root_for(path, None)))


def _check_newest(run: Path | str, step: int, newest: int, otherwise: str) -> None:
    if step < newest:
        raise UserError(
            f"{run} has gone on past step {step}, and a run continues from its newest checkpoint. "
            f"Name step {newest}, or {otherwise}."
        )


def _saved_here(path: Path) -> Path | None:
    root = folders.root_for(run_folder(path.parent, band_in(path.name)), None)
    folder = folders.named(root, step_in(path.name))
    return folder if _SAVED.fullmatch(path.name) and folder.is_dir() else None


def _on_hub(path: Path, repo_id: str) -> Path | None:
    """Download TorchDiff's file, or else the checkpoint that a later run uploaded for its step."""
    base = path.name
    step = step_in(base)
    places = (path.as_posix(), f"checkpoints/{path}", base, f"checkpoints/{base.removeprefix('model_')}")
    with explained(f"{path} in {repo_id}", "Check both names."):
        if (theirs := _snapshot(repo_id)) and (files := [file for file in places if file in theirs.files]):
            return theirs.torchdiff_weights(files[0])
        ours = _snapshot(run_repo(repo_id, band_in(base))) if _SAVED.fullmatch(base) else None
        if not ours or step > (newest := max(checkpoint_steps(ours.files), default=-1)):
            return None
        _check_newest(ours.id, step, newest, "download the earlier one and name another --repo_id")
        return ours.checkpoint(step, whole_state=True)


def _snapshot(repo_id: str) -> Snapshot | None:
    """List a repo's files, or return None if this user has no such repo."""
    try:
        with explained(f"The list of {repo_id}'s files", ""):
            return Snapshot(repo_id)
    except Unreachable:
        raise
    except UserError:
        return None
