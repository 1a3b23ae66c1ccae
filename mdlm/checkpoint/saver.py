"""Saving checkpoints, in the background or not, and deleting the ones that are no longer kept."""

import dataclasses
import errno
import logging
import math
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from mdlm.checkpoint import checksums, folders, writer
from mdlm.checkpoint.folders import VALIDATION, Score
from mdlm.checkpoint.model import CONFIG, ModelConfig, write_weights
from mdlm.checkpoint.state import TRAINING, State, TrainState, capture
from mdlm.config.settings import SaveSettings
from mdlm.core.outputs import sync
from mdlm.data import Tokenizer
from mdlm.errors import UserError
from mdlm.parallel.shards import LocalShard

log = logging.getLogger(__name__)


def kept_steps(settings: SaveSettings, scores: Mapping[int, Score], validation: str | None) -> set[int]:
    """Return the steps whose checkpoints stay. Only scores of the present `validation` compete for the best."""
    kept = set(sorted(scores)[-settings.keep :])
    if not settings.best:
        return kept
    # Release 0.1.0 did not record its validation, so its best can be neither compared nor ruled out.
    for comparable in {validation, None}:
        ranked = [
            (score.nelbo, step)
            for step, score in scores.items()
            if score.nelbo is not None and score.validation == comparable
        ]
        if ranked:
            kept.add(min(ranked)[1])
    return kept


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

    `existing` are the run's earlier checkpoints. After each save, rank 0 deletes those of its own that are no longer
    kept. It does so inside `after_save`, which gives one to spare, if any.
    """

    def __init__(
        self,
        root: Path,
        existing: list[Path],
        settings: SaveSettings,
        train_state: TrainState,
        description: Description,
        on_saved: Callable[[], None],
        after_save: Callable[[], AbstractContextManager[Path | None]],
    ) -> None:
        self.on_saved, self.after_save = on_saved, after_save
        self.root, self.settings, self.train_state, self.description = (
            root,
            settings,
            train_state,
            description,
        )
        self.validation = description.settings.get(VALIDATION)
        self.world = train_state.model.world.for_thread()
        self.renames, self.scores = self.world.on_main(lambda: (folders.can_rename(root), _scores(existing)))
        comparable = (score.nelbo for score in self.scores.values() if score.validation == self.validation)
        self.best = min((nelbo for nelbo in comparable if nelbo is not None), default=math.inf)
        self.host_buffers: dict[tuple[str, str], torch.Tensor] = {}
        self.thread = ThreadPoolExecutor(1, "save", initializer=self.world.take_device)
        self.pending: Future[None] | None = None

    def is_due(self, step: int, nelbo: float | None) -> bool:
        if self.pending and self.pending.done():
            self.wait()
        is_best = self.settings.best and nelbo is not None and nelbo < self.best
        return is_best or bool(self.settings.every and step % self.settings.every == 0)

    def save(self, step: int, nelbo: float | None, wait: bool) -> None:
        self.wait()
        self.best = min(self.best, math.inf if nelbo is None else nelbo)
        state = capture(self.train_state)
        if wait or not self.settings.background:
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
        self.host_buffers.clear()

    def _copy_of(self, state: State) -> State:
        """On the host, so that training can go on."""
        on_cuda = self.world.device.type == "cuda"

        def staged(key: tuple[str, str], held: LocalShard) -> LocalShard:
            if key not in self.host_buffers:
                self.host_buffers[key] = torch.empty(
                    held.values.shape, dtype=held.values.dtype, pin_memory=on_cuda
                )
            return LocalShard(
                self.host_buffers[key].copy_(held.values.detach(), non_blocking=on_cuda), held.boxes
            )

        model = {name: staged(("model", name), held) for name, held in state.model.items()}
        training = {name: staged(("training", name), held) for name, held in state.training.items()}
        if on_cuda:
            torch.cuda.synchronize()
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
                averaged=self.train_state.average is not None,
                optimizer=state.optimizer,
                files=self._write(draft, state),
            )
            if self.world.is_main:
                manifest.write(draft)
                if self.renames:
                    draft.rename(final)
                sync(self.root)
                self.on_saved()
        except OSError as error:
            with suppress(OSError):
                folders.remove(draft)
            good = [folders.named(self.root, step) for step in sorted(self.scores, reverse=True)]
            raise UserError(
                f"Step {step} could not be saved in {self.root}: {error.strerror or error}. "
                + (f"{good[0].name} is whole. " if good else "")
                + "Make room, or move that folder and name it with save.dir; then run again with the same run_dir."
            ) from None
        self.scores[step] = manifest.score
        self.world.on_main(self.prune)

    def _begin(self, final: Path, draft: Path, step: int) -> None:
        if (
            folders.foreign_files(final) or (final / folders.MANIFEST).exists()
        ):  # put there since the run began
            log.warning(
                f"{final} is not this run's, so it is kept as {checksums.set_aside(final, 'old').name}."
            )
        folders.remove(final)  # the remains of an interrupted save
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
            summaries = {file.relative_to(folder).as_posix(): checksums.checksum(file) for file in mine}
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
        kept = kept_steps(self.settings, self.scores, self.validation)
        with self.after_save() as spared:
            for step in self.scores.keys() - kept:
                if (folder := folders.named(self.root, step)) == spared:
                    continue
                try:
                    folders.remove(folder)
                    del self.scores[step]
                except OSError as error:  # such as NFS with a reader; not worth the run
                    log.warning(f"{folder} could not be deleted: {error.strerror}.")


def export(
    folder: Path, train_state: TrainState, description: Description, step: int, dtype: str = "float32"
) -> None:
    """Write the final model as whole tensors, gathered one at a time. Files that the user has put there stay."""

    def gathered(name: str) -> tuple[str, torch.Tensor]:
        train_state.model.world.barrier()  # while rank 0 writes
        return name, train_state.model.whole(name, train_state.final_weights.get(name)).to(
            getattr(torch, dtype)
        )

    weights = map(gathered, train_state.model.shard_specs)
    if not train_state.model.world.is_main:
        for _ in weights:  # each gather needs every rank
            pass
        return
    try:
        with checksums.replacing(folder, keep_edits=True, unlisted=[CONFIG]) as draft:
            write_weights(draft, weights)
            description.write_model(draft, step)
    except OSError as error:
        raise UserError(
            f"The final model could not be written to {folder}: {error.strerror or error}. Nothing is lost. "
            f"Make room, and `mdlm train run_dir={folder.parent}` writes it from the last checkpoint."
        ) from None


def _scores(checkpoints: list[Path]) -> dict[int, Score]:
    scores = {}
    for folder in checkpoints:
        try:
            scores[folders.step_of(folder)] = folders.Manifest.read(folder).score
        except UserError:
            scores[folders.step_of(folder)] = Score(None, None)
    return scores
