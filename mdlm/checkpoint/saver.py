"""Saving checkpoints, in the background or not, and deleting the ones that are no longer kept."""

import dataclasses
import errno
import logging
import math
import shutil
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

from mdlm.checkpoint import folders, writer
from mdlm.checkpoint.model import CONFIG, ModelConfig, write_weights
from mdlm.checkpoint.state import TRAINING, State, capture
from mdlm.data import Tokenizer
from mdlm.errors import Count, Natural, UserError
from mdlm.learner import Learner
from mdlm.parallel.holdings import Held

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SaveSettings:
    """The `save` keys. conf/train.yaml says what each means."""

    every: Natural | None
    keep: Count
    best: bool
    dir: str | None
    background: bool
    dtype: Literal["float32", "bfloat16"] = "float32"

    def kept(self, bounds: Mapping[int, float | None]) -> set[int]:
        """Of checkpoints with this val/nelbo by step, those that stay."""
        ranked = sorted((nelbo, step) for step, nelbo in bounds.items() if nelbo is not None and self.best)
        return {*sorted(bounds)[-self.keep :], *(step for _, step in ranked[:1])}


@dataclass(frozen=True)
class Description:
    """What every checkpoint of a run says about it."""

    model: ModelConfig
    tokenizer: Tokenizer | None
    settings: dict[str, Any]
    boundaries: list[int]

    def write_model(self, folder: Path, step: int) -> None:
        dataclasses.replace(self.model, step=step).write(folder, self.tokenizer)


class CheckpointSaver:
    """All ranks call it alike. A checkpoint is built under a hidden name and renamed; where the file system
    cannot rename, it is built in place. Either way it counts only once its manifest, written last, is there.

    After each save, rank 0 deletes old checkpoints inside `after_save`, which gives one to spare, if any.
    """

    def __init__(
        self,
        run_dir: Path,
        settings: SaveSettings,
        learner: Learner,
        description: Description,
        after_save: Callable[[], AbstractContextManager[Path | None]] = nullcontext,
    ) -> None:
        self.after_save = after_save
        self.run_dir, self.root = run_dir, folders.root_for(run_dir, settings.dir)
        self.settings, self.learner, self.description, root = settings, learner, description, self.root
        self.world = learner.world.for_thread()
        self.renames, self.bounds = self.world.on_main(lambda: (folders.can_rename(root), _bounds(root)))
        self.best = min(self.bounds.values(), default=math.inf)
        on_cuda = self.world.device.type == "cuda"
        staging = StagingOptions(
            use_pinned_memory=on_cuda,
            use_non_blocking_copy=on_cuda,
            use_shared_memory=False,
            use_async_staging=False,
        )
        self.stager = DefaultStager(staging)
        self.thread = ThreadPoolExecutor(1, "save", initializer=self.world.take_device)
        self.pending: Future[None] | None = None

    def after_step(self, step: int, nelbo: float | None, force: bool) -> None:
        nelbo = nelbo if nelbo is not None and math.isfinite(nelbo) else None
        is_best = self.settings.best and nelbo is not None and nelbo < self.best
        due = force or is_best or bool(self.settings.every and step % self.settings.every == 0)
        if due or (self.pending and self.pending.done()):
            self.wait()
        if not due:
            return
        self.best = min(self.best, math.inf if nelbo is None else nelbo)
        state = capture(self.learner)
        if force or not self.settings.background:
            self._save(step, nelbo, state)
        else:
            self.pending = self.thread.submit(self._save, step, nelbo, self._copy_of(state))

    def wait(self) -> None:
        """For the save in the background, whose error is raised here."""
        pending, self.pending = self.pending, None
        if pending:
            pending.result()

    def close(self) -> None:
        self.thread.shutdown()
        self.stager.close()

    def _copy_of(self, state: State) -> State:
        """On the host, so that training can go on."""
        parts = {"model": state.model, "training": state.training}
        values = {part: {name: held.values for name, held in each.items()} for part, each in parts.items()}
        copies: Any = self.stager.stage(values)
        model, training = (
            {name: Held(copies[part][name], held.boxes) for name, held in each.items()}
            for part, each in parts.items()
        )
        return State(model, training, state.optimizer)

    def _save(self, step: int, nelbo: float | None, state: State) -> None:
        final = folders.named(self.root, step)
        draft = folders.hidden(final) if self.renames else final
        try:
            self.world.on_main(lambda: self._begin(final, draft, step))
            manifest = folders.Manifest(
                step=step,
                settings=self.description.settings,
                boundaries=self.description.boundaries,
                nelbo=nelbo,
                averaged=self.learner.average is not None,
                optimizer=state.optimizer,
                files=self._write(draft, state),
            )
            if self.world.is_main:
                manifest.write(draft)
                if self.renames:
                    draft.rename(final)
                folders.sync(self.root)
                folders.note_saved(self.run_dir, self.root)
        except OSError as error:
            shutil.rmtree(draft, ignore_errors=True)
            good = folders.finished(self.root)
            raise UserError(
                f"Step {step} could not be saved in {self.root}: {error.strerror or error}. "
                + (f"{good[0].name} is whole. " if good else "")
                + "Make room, or move that folder and name it with save.dir; then run again with the same run_dir."
            ) from None
        if nelbo is not None:
            self.bounds[step] = nelbo
        self.world.on_main(self.prune)

    def _begin(self, final: Path, draft: Path, step: int) -> None:
        folders.remove(final)  # only ever the remains of an interrupted save
        draft.mkdir()
        self.description.write_model(draft, step)

    def _write(self, folder: Path, state: State) -> dict[str, list[int]]:
        """Each rank writes its blocks and sums up its files. One rank's failure is raised on all."""
        summaries, failure, rank = {}, None, self.world.rank
        try:
            mine = writer.write(folder, state.model, rank) + writer.write(
                folder / TRAINING, state.training, rank
            )
            if self.world.is_main:
                mine += [
                    file for file in folder.iterdir() if file.is_file() and not file.name.startswith("shard-")
                ]
            summaries = {file.relative_to(folder).as_posix(): folders.summary(file) for file in mine}
        except FileNotFoundError:
            failure = OSError(
                errno.ENOENT, f"rank {rank} cannot see it, and all nodes must share that folder"
            )
        except OSError as error:
            failure = error
        files: dict[str, list[int]] = {}
        for theirs, their_failure in self.world.gather((summaries, failure)):
            if their_failure:
                raise their_failure
            files |= theirs
        if self.world.is_main and (unseen := [name for name in files if not (folder / name).exists()]):
            raise UserError(
                f"Rank 0 cannot see {folder / unseen[0]}. Give save.dir a folder that all nodes share."
            )
        return dict(sorted(files.items()))

    def prune(self) -> None:
        stored = {folders.step_of(folder): folder for folder in folders.finished(self.root)}
        kept = self.settings.kept({step: self.bounds.get(step) for step in stored})
        with self.after_save() as spared:
            for folder in {stored[step] for step in stored.keys() - kept if stored[step] != spared}:
                try:
                    folders.remove(folder)
                except OSError as error:  # such as NFS with a reader; not worth the run
                    log.warning(f"{folder} could not be deleted: {error.strerror}.")


def export(
    folder: Path, learner: Learner, description: Description, step: int, dtype: str = "float32"
) -> None:
    """Write the final model as whole tensors, gathered one at a time. Its config.json comes last, so an
    interrupted export is not taken for a model. Files that the user has put there stay."""

    def gathered(name: str) -> tuple[str, torch.Tensor]:
        learner.world.max(0)  # while rank 0 writes, the others wait here, where NCCL's timeout does not run
        return name, learner.replica.whole(name, learner.final_weights.get(name)).to(getattr(torch, dtype))

    weights = map(gathered, learner.replica.holdings)
    if not learner.world.is_main:
        for _ in weights:  # each gather needs every rank
            pass
        return
    folder.mkdir(exist_ok=True)
    for file in [folder / CONFIG, *folder.glob("model*.safetensors*")]:
        file.unlink(missing_ok=True)
    write_weights(folder, weights)
    description.write_model(folder, step)


def _bounds(root: Path) -> dict[int, float]:
    """val/nelbo by step, of the checkpoints that are already there."""
    bounds = {}
    for folder in folders.finished(root):
        with suppress(UserError):
            if (nelbo := folders.Manifest.read(folder).nelbo) is not None:
                bounds[folders.step_of(folder)] = nelbo
    return bounds
