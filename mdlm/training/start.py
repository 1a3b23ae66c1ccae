"""Where a run starts: at its own newest checkpoint, another run's, some weights, or nothing."""

import functools
import logging
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from mdlm.checkpoint import folders, resume, state, tensors
from mdlm.checkpoint.checksums import find_damage
from mdlm.checkpoint.folders import Manifest
from mdlm.checkpoint.model import ModelConfig, check_weights
from mdlm.config import environment
from mdlm.data import SequenceStream
from mdlm.data.chat_source import ChatSource
from mdlm.data.remote import is_remote
from mdlm.errors import UserError
from mdlm.hub.repo import Repo
from mdlm.hub.resume import catch_up, check_catch_up
from mdlm.interop import remote
from mdlm.interop.base import bases_of
from mdlm.interop.locate import checkpoints_in, checksums_of, locate
from mdlm.models.lora import FACTORS
from mdlm.parallel.world import DistContext
from mdlm.training.description import learning_settings
from mdlm.training.run_dir import RunDir
from mdlm.training.spec import RunSpec, make_stream
from mdlm.training.trainer import Trainer

log = logging.getLogger(__name__)

_CHAT_OF_FIRST_RELEASE = (
    "its chat now gives other tokens. This run began under 0.1.0, whose tokens were wrong for several turns, "
    "reasoning, tools and answers marked as bad. Its weights still load. It is best to train again in a new "
    "run_dir; allow_changes finishes this run on the corrected tokens."
)


@dataclass(frozen=True)
class Start:
    stream: SequenceStream
    done_steps: int = 0
    weights: Path | None = None
    new_parameters: tuple[str, ...] = ()  # those that `weights` lacks
    manifest: Manifest | None = None  # if it continues a checkpoint's whole state
    with_optimizer: bool = False
    run_id: str | None = None  # if that checkpoint is the run's own

    def load(self, trainer: Trainer, spec: RunSpec) -> None:
        trainer.first_step = self.done_steps + 1
        if self.weights and self.manifest:
            if spec.adapter and spec.base_folder:
                base = [*bases_of(spec.base_folder), spec.base_folder]
                state.read_weights(trainer.state.model, base, trainer.state.stored_names)
            state.restore(trainer.state, self.weights, self.with_optimizer)
            trainer.nelbo = self.manifest.nelbo
        elif self.weights:
            state.load_weights(trainer.state, [*bases_of(self.weights), self.weights], self.new_parameters)


def find_start(
    spec: RunSpec, run_dir: RunDir, world: DistContext, dtype: torch.dtype, repo: Repo | None
) -> Start:
    """A dry run downloads and writes nothing here."""
    candidates = world.on_main(lambda: run_dir.checkpoints(repo.run_id) if repo else run_dir.checkpoints())
    own = resume.newest_whole(candidates, world)
    check_repo = functools.partial(_check_repo, spec, dtype)
    if repo and spec.run.dry_run:
        check_catch_up(repo, run_dir.path, own, check_repo)
    elif repo:
        own = world.on_main(functools.partial(catch_up, repo, run_dir.path, run_dir.root, own, check_repo))
    start = _continue(spec, own, dtype, is_own=True) if own else _begin(spec, world, dtype)
    steps = range(start.done_steps + 1, start.stream.steps + 1)
    world.on_main(lambda: run_dir.check_start(start.run_id, steps))
    return start


def compare(spec: RunSpec, manifest: Manifest, dtype: torch.dtype) -> tuple[SequenceStream, dict[str, str]]:
    """Return the stream that continues a checkpoint's, and the settings that differ from the checkpoint's."""
    # Release 0.1.0 stored the environment's values, where today's settings have references.
    before = environment.settings_for_storage(manifest.settings, spec.config)
    before[folders.STEPS] = manifest.settings[folders.STEPS]
    changed = resume.changes(before, learning_settings(spec, dtype))
    stream = spec.stream
    if not any(key.startswith("curriculum.") for key in changed):  # a longer run keeps its phases
        stream = make_stream(spec, spec.corpus, manifest.boundaries)
    has_chat = any(isinstance(source, ChatSource) for source in spec.corpus.sources.values())
    if "data" in changed and has_chat and manifest.score.validation is None:  # as in release 0.1.0
        changed["data"] = _CHAT_OF_FIRST_RELEASE
    if spec.run.dry_run:  # neither the device nor the data need be here
        if spec.hardware.precision == "auto" and spec.hardware.planned_device(dry_run=True).accelerator:
            changed.pop("hardware.precision", None)
        if any(is_remote(str(spec.config["data"].get(key))) for key in ("path", "val_path")):
            changed.pop("data", None)
            if spec.trainer.epochs:
                changed.pop(folders.STEPS, None)
    return stream, changed


def _begin(spec: RunSpec, world: DistContext, dtype: torch.dtype) -> Start:
    """Start a run that has no checkpoint of its own."""
    init_from = spec.run.init_from
    resume_from = spec.run.resume_from
    has_weights_here = spec.init_checkpoint and tensors.weight_files(spec.init_checkpoint)
    if spec.run.dry_run and (init_from or resume_from) and not has_weights_here:
        return Start(spec.stream)
    if resume_from and remote.is_torchdiffs(resume_from):
        converted = world.on_main(lambda: locate(resume_from, "resume_from"))
        log.info(
            "TorchDiff's optimiser file is a pickle, so it is left unread and the optimiser starts afresh."
        )
        return _at_step(spec, ModelConfig.read(converted).step, converted)
    if resume_from and (
        other := resume.newest_whole(world.on_main(lambda: checkpoints_in(resume_from)), world)
    ):
        return _continue(spec, other, dtype, is_own=False)
    done_steps = (spec.run.start_step or 1) - 1
    if not init_from:
        return _at_step(spec, done_steps, None)
    weights = _verified_weights(init_from, world)
    return replace(_at_step(spec, done_steps, weights), new_parameters=_new_parameters(spec, weights))


def _continue(spec: RunSpec, folder: Path, dtype: torch.dtype, is_own: bool) -> Start:
    """Start from a checkpoint's whole state, unless the settings differ in a way that is not allowed."""
    manifest = Manifest.read(folder)
    stream, changed = compare(spec, manifest, dtype)
    with_optimizer = is_own or spec.run.resume_optimizer
    if not is_own:
        changed.pop("init_from", None)
    if not with_optimizer:
        changed = {key: change for key, change in changed.items() if not key.startswith("optimizer.")}
    if manifest.step > stream.steps or (manifest.step == stream.steps and not is_own):
        raise UserError(
            f"{folder} is at step {manifest.step}, and this run ends at step {stream.steps}. "
            "Raise trainer.steps, or start again from its weights with init_from and a new run_dir."
        )
    resume.refuse_changes(changed, spec.run.allow_changes, folder)
    for key, change in changed.items():
        log.warning(f"Continuing with a change of {key}: {change}.")
    if changed.keys() & {"optimizer._target_", "model.train_embedding"}:
        log.warning("The optimiser is another one, or trains other weights, so its state starts afresh.")
        with_optimizer = False
    run_id = manifest.run_id if is_own else None
    return Start(
        stream, manifest.step, folder, manifest=manifest, with_optimizer=with_optimizer, run_id=run_id
    )


def _at_step(spec: RunSpec, done_steps: int, weights: Path | None) -> Start:
    if done_steps >= spec.stream.steps:
        raise UserError(
            f"This run would start at step {done_steps + 1}, and it ends at step {spec.stream.steps}. "
            "Raise trainer.steps."
        )
    return Start(spec.stream, done_steps, weights)


def _verified_weights(name: str, world: DistContext) -> Path:
    """Find the weights of `init_from`. The ranks share the work of checking their checksums."""
    folder = world.on_main(lambda: locate(name, "init_from", verify=False))
    checksums = dict(list(checksums_of(folder).items())[world.rank :: world.size])
    if any(world.gather(find_damage(folder, checksums))):
        return world.on_main(lambda: locate(name, "init_from"))  # refuses it, or finds an earlier checkpoint
    return folder


def _new_parameters(spec: RunSpec, folder: Path) -> tuple[str, ...]:
    """Return the parameters that `folder` lacks. Stored weights that the model has no place for are refused."""
    whole, *_ = *bases_of(folder), folder
    check_weights(whole)  # so that a lost file is not taken for new parameters
    check_weights(folder)
    stored = tensors.stored(whole)
    parameters = dict(spec.meta_model.named_parameters())
    tensors.check_fit(
        whole, {name: value for name, value in parameters.items() if name in stored or not stored}
    )
    new = tuple(name for name in parameters if name not in stored)
    if spec.adapter and (frozen := [name for name in new if not name.endswith(FACTORS)]):
        raise UserError(
            f"{folder} lacks {frozen[0]}, which adapter=lora would never train. Drop one of the two."
        )
    return new


def _check_repo(spec: RunSpec, dtype: torch.dtype, manifest: Manifest, repo_id: str) -> None:
    """Refuse a Hub checkpoint with other settings before its download, which leaves the run's folder as it was."""
    _, changed = compare(spec, manifest, dtype)
    resume.refuse_changes(changed, spec.run.allow_changes, f"The run in {repo_id}", "hub.repo_id")
