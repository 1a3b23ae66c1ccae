"""Saves checkpoints and the final model, and deletes the checkpoints that are no longer kept."""

import errno
import logging
import math
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mdlm.checkpoint import folders, tensors
from mdlm.checkpoint.checksums import Checksum, checksum, replacing, set_aside
from mdlm.checkpoint.folders import VALIDATION, Manifest, Score
from mdlm.checkpoint.model import ModelConfig, write_weights
from mdlm.checkpoint.state import TRAINING, Snapshot, TrainState, capture
from mdlm.config.settings import SaveSettings
from mdlm.core.outputs import sync
from mdlm.data import Tokenizer
from mdlm.errors import UserError
from mdlm.parallel.shards import LocalShard

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Description:
    """What every checkpoint of a run says about it."""

    model: ModelConfig
    tokenizer: Tokenizer | None
    settings: dict[str, Any]
    boundaries: list[int]

    def write_model(self, folder: Path, step: int) -> None:
        replace(self.model, step=step).write(folder, self.tokenizer)


class CheckpointSaver:
    """Every rank calls it alike. Each writes its own shards, and rank 0 commits and prunes."""

    def __init__(
        self,
        root: Path,
        existing: list[Path],
        settings: SaveSettings,
        state: TrainState,
        description: Description,
    ) -> None:
        self.root = root
        self.settings = settings
        self.state = state
        self.description = description
        self.on_saved: list[Callable[[], None]] = []  # rank 0 calls them after each commit
        self.pinned: int | None = None  # a step that is being read, and so is not pruned
        self.pruning = threading.Lock()  # hold it to choose and pin a step

        self._world = state.model.world.for_thread()
        self._validation = description.settings.get(VALIDATION)
        self._scores = self._world.on_main(lambda: _read_scores(existing))
        self._best = min(_ranked(self._scores, self._validation), default=(math.inf, 0))[0]
        self._host_buffers: dict[tuple[str, str], Tensor] = {}
        self._thread = ThreadPoolExecutor(1, "save", initializer=self._world.take_device)
        self._pending: Future[None] | None = None

    def is_due(self, step: int, nelbo: float | None) -> bool:
        if self._pending and self._pending.done():
            self.wait()
        is_best = self.settings.best and nelbo is not None and nelbo < self._best
        return is_best or bool(self.settings.every and step % self.settings.every == 0)

    def save(self, step: int, nelbo: float | None, wait: bool) -> None:
        self.wait()
        if nelbo is not None:
            self._best = min(self._best, nelbo)
        snapshot = capture(self.state)
        if wait or not self.settings.background:
            self._save(step, nelbo, snapshot)
        else:
            self._pending = self._thread.submit(self._save, step, nelbo, self._copy_to_host(snapshot))

    def wait(self) -> None:
        """Wait for the background save, and raise its error if it failed."""
        if pending := self._pending:
            self._pending = None
            pending.result()

    def close(self) -> None:
        self._thread.shutdown()
        self._host_buffers.clear()

    def save_final_model(self, folder: Path, step: int) -> None:
        weights = self._gather_weights()
        if not self._world.is_main:
            for _ in weights:  # each gather needs every rank
                pass
            return
        try:
            with replacing(folder) as draft:
                write_weights(draft, weights)
                self.description.write_model(draft, step)
        except OSError as error:
            raise UserError(
                f"The final model could not be written to {folder}: {error.strerror or error}. Nothing is lost. "
                f"Make room, and `mdlm train run_dir={folder.parent}` writes it from the last checkpoint."
            ) from None

    def kept_steps(self, scores: Mapping[int, Score]) -> set[int]:
        """Return the steps that `save.keep` and `save.best` keep."""
        kept = set(sorted(scores)[-self.settings.keep :])
        # Release 0.1.0 did not record its validation data, so its best can be neither compared nor ruled out.
        for validation in (self._validation, None):
            if self.settings.best and (ranked := _ranked(scores, validation)):
                kept.add(min(ranked)[1])
        return kept

    def prune(self) -> None:
        with self.pruning:
            for step in self._scores.keys() - self.kept_steps(self._scores):
                if step == self.pinned:
                    continue
                folder = folders.named(self.root, step)
                try:
                    folders.remove(folder)
                    del self._scores[step]
                except OSError as error:  # such as NFS with a reader; not worth the run
                    log.warning(f"{folder} could not be deleted: {error.strerror}.")

    def _gather_weights(self) -> Iterator[tuple[str, Tensor]]:
        model = self.state.model
        for name in self.state.stored_names:
            model.world.barrier()  # while rank 0 writes
            whole = model.whole(name, self.state.final_weights.get(name))
            yield name, whole.to(getattr(torch, self.settings.dtype))

    def _copy_to_host(self, snapshot: Snapshot) -> Snapshot:
        on_cuda = self._world.device.type == "cuda"

        def copy(key: tuple[str, str], shard: LocalShard) -> LocalShard:
            values = shard.values.detach()
            if key not in self._host_buffers:
                self._host_buffers[key] = torch.empty(values.shape, dtype=values.dtype, pin_memory=on_cuda)
            return replace(shard, values=self._host_buffers[key].copy_(values, non_blocking=on_cuda))

        model = {name: copy(("model", name), shard) for name, shard in snapshot.model.items()}
        training = {name: copy(("training", name), shard) for name, shard in snapshot.training.items()}
        if on_cuda:
            torch.cuda.synchronize()
        return Snapshot(model, training, snapshot.optimizer)

    def _save(self, step: int, nelbo: float | None, snapshot: Snapshot) -> None:
        folder = folders.named(self.root, step)
        try:
            config_files = self._world.on_main(lambda: self._begin(folder, step))
            manifest = Manifest(
                step=step,
                settings=self.description.settings,
                boundaries=self.description.boundaries,
                nelbo=nelbo,
                averaged=self.state.average is not None,
                optimizer=snapshot.optimizer,
                files=dict(sorted((config_files | self._write_shards(folder, snapshot)).items())),
            )
            if self._world.is_main:
                self._commit(folder, manifest)
        except OSError as error:
            folders.sweep_up(self.root)
            intact = f"{folders.named(self.root, max(self._scores)).name} is whole. " if self._scores else ""
            raise UserError(
                f"Step {step} could not be saved in {self.root}: {error.strerror or error}. {intact}"
                "Make room, or move that folder and name it with save.dir; then run again with the same run_dir."
            ) from None
        self._scores[step] = manifest.score
        self._world.on_main(self.prune)

    def _begin(self, folder: Path, step: int) -> dict[str, Checksum]:
        """Create the folder with the config and the tokenizer, and return their checksums."""
        if folders.foreign_files(folder) or (folder / folders.MANIFEST).exists():  # put there during the run
            log.warning(f"{folder} is not this run's, so it is kept as {set_aside(folder, 'old').name}.")
        folders.begin(folder)
        self.description.write_model(folder, step)
        files = list(folder.glob("[!.]*"))
        for file in files:
            sync(file)
        return {file.name: checksum(file) for file in files}

    def _write_shards(self, folder: Path, snapshot: Snapshot) -> dict[str, Checksum]:
        """Write this rank's shards, and return the checksums of every rank's. One rank's failure is raised on all."""
        rank = self._world.rank
        result: dict[str, Checksum] | OSError
        try:
            files = tensors.write_shards(folder, snapshot.model, rank)
            files += tensors.write_shards(folder / TRAINING, snapshot.training, rank)
            result = {file.relative_to(folder).as_posix(): checksum(file) for file in files}
        except FileNotFoundError:
            result = OSError(errno.ENOENT, f"rank {rank} cannot see it, and all nodes must share that folder")
        except OSError as error:
            result = error
        checksums: dict[str, Checksum] = {}
        for of_rank in self._world.gather(result):
            if isinstance(of_rank, OSError):
                raise of_rank
            checksums |= of_rank
        return checksums

    def _commit(self, folder: Path, manifest: Manifest) -> None:
        for name in manifest.files:
            if not (folder / name).exists():
                raise UserError(
                    f"Rank 0 cannot see {folder / name}. Give save.dir a folder that all nodes share."
                )
        folders.commit(folder, manifest)
        for listener in self.on_saved:
            listener()


def _read_scores(checkpoints: list[Path]) -> dict[int, Score]:
    manifests = {folders.step_of(folder): Manifest.try_read(folder) for folder in checkpoints}
    return {step: manifest.score if manifest else Score() for step, manifest in manifests.items()}


def _ranked(scores: Mapping[int, Score], validation: str | None) -> list[tuple[float, int]]:
    """Return the NELBO and the step of each checkpoint that was scored on this validation data."""
    return [
        (score.nelbo, step)
        for step, score in scores.items()
        if score.nelbo is not None and score.validation == validation
    ]
