"""Where a run starts: at its own newest checkpoint, another run's, some weights, or nothing."""

import functools
import logging
from dataclasses import dataclass
from pathlib import Path

import torch

from mdlm.checkpoint import folders, remote, resume, state
from mdlm.checkpoint.locate import checkpoints_of, locate
from mdlm.checkpoint.model import ModelConfig
from mdlm.data import RowStream
from mdlm.errors import UserError
from mdlm.hub_client import is_repo_id, retried
from mdlm.learner import Learner
from mdlm.parallel.world import World
from mdlm.run.setup import Setup
from mdlm.run.uploads import Uploads

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Start:
    stream: RowStream
    done_steps: int = 0
    weights: Path | None = None
    whole_state: bool = False
    with_optimizer: bool = False
    nelbo: float | None = None

    def load(self, learner: Learner) -> None:
        if self.weights and self.whole_state:
            state.restore(learner, self.weights, self.with_optimizer)
        elif self.weights:
            state.load_weights(learner, self.weights)


def find_start(
    setup: Setup, root: Path, world: World, dtype: torch.dtype, uploads: Uploads | None = None
) -> Start:
    run = setup.run
    own = resume.newest_whole(world.on_main(lambda: folders.finished(root)), world)
    if uploads:
        own = world.on_main(
            functools.partial(uploads.catch_up, own, root, functools.partial(_vet, setup, dtype))
        )
    if own and run.resume_from and root.resolve() in Path(run.resume_from).expanduser().resolve().parents:
        raise UserError(
            f"resume_from={run.resume_from} is this run's own, and a run always continues from its newest "
            "checkpoint. To go back to that step, name a new run_dir."
        )
    if not own and run.resume_from and remote.is_torchdiffs(run.resume_from):
        converted = world.on_main(lambda: locate(str(run.resume_from), "resume_from"))
        log.info(
            "TorchDiff's optimiser file is a pickle, so it is left unread and the optimiser starts afresh."
        )
        return _from_weights(setup, converted, ModelConfig.read(converted).step)
    folder = own
    if not own and (other := run.resume_from):
        folder = resume.newest_whole(world.on_main(lambda: _checkpoints_in(other)), world)
    if not folder:
        weights = world.on_main(lambda: locate(run.init_from, "init_from") if run.init_from else None)
        return _from_weights(setup, weights, (run.start_step or 1) - 1)

    manifest = folders.Manifest.read(folder)
    stream, changed = compare(setup, manifest, dtype)
    with_optimizer = bool(own or run.resume_optimizer)
    if not own:
        changed.pop("init_from", None)
    if not with_optimizer:
        changed = {key: change for key, change in changed.items() if not key.startswith("optimizer.")}
    if manifest.step > stream.steps or (manifest.step == stream.steps and not own):
        raise UserError(
            f"{folder} is at step {manifest.step}, and this run ends at step {stream.steps}. "
            "Raise trainer.steps, or start again from its weights with init_from and a new run_dir."
        )
    resume.refuse_changes(changed, run.allow_changes, folder)
    for key, change in changed.items():
        log.warning(f"Continuing with a change of {key}: {change}.")
    if changed.keys() & {"optimizer._target_", "model.train_embedding"}:
        log.warning("The optimiser is another one, or trains other weights, so its state starts afresh.")
        with_optimizer = False
    return Start(stream, manifest.step, folder, True, with_optimizer, manifest.nelbo)


def _from_weights(setup: Setup, weights: Path | None, done_steps: int) -> Start:
    stream = setup.make_stream()
    if done_steps >= stream.steps:
        raise UserError(
            f"This run would start at step {done_steps + 1}, and it ends at step {stream.steps}. Raise trainer.steps."
        )
    return Start(stream, done_steps, weights)


def compare(setup: Setup, manifest: folders.Manifest, dtype: torch.dtype) -> tuple[RowStream, dict[str, str]]:
    """The stream that continues a checkpoint's, and the settings that differ from its own."""
    before = setup.completed(manifest.settings)
    changed = resume.changes(before, setup.learning_settings(setup.make_stream().steps, dtype))
    same_curriculum = not any(key.startswith("curriculum.") for key in changed)
    stream = setup.make_stream(manifest.boundaries if same_curriculum else None)
    return stream, resume.changes(before, setup.learning_settings(stream.steps, dtype))


def _vet(setup: Setup, dtype: torch.dtype, manifest: folders.Manifest, repo_id: str) -> None:
    """Before the download, so that a refusal leaves the run's folder as it was."""
    _, changed = compare(setup, manifest, dtype)
    resume.refuse_changes(changed, setup.run.allow_changes, f"The run in {repo_id}", "hub.repo_id")


def _checkpoints_in(name: str) -> list[Path]:
    path = Path(name).expanduser()
    if not path.exists() and is_repo_id(name):
        download = functools.partial(remote.newest_checkpoint, name, whole_state=True)
        path = retried(f"Downloading resume_from={name}", download) or path
    found = [path] if (path / folders.MANIFEST).exists() else folders.finished(checkpoints_of(path))
    if not found:
        raise UserError(
            f"resume_from={name} holds no checkpoint. Name a run folder or one checkpoint's folder; "
            "for weights alone, use init_from."
        )
    return found
