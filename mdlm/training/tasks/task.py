"""The interface between the trainer and what it optimises."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from mdlm.batch import Batch
from mdlm.checkpoint.model import ModelConfig
from mdlm.config.settings import TrainerSettings
from mdlm.core.callback import Callback
from mdlm.data import Corpus, Tokenizer
from mdlm.diagnostics import LossBreakdown
from mdlm.loss import CrossEntropy, Loss
from mdlm.parallel.model import ParallelModel
from mdlm.sampling import Sampler
from mdlm.training import scaling
from mdlm.training.loader import BatchLoader


@dataclass(frozen=True)
class StepOutput:
    """Sums over this rank's sequences, as scalars on its device. The trainer adds up those of all ranks."""

    loss: Tensor
    count: Tensor  # what the loss and its gradient are divided by, such as the number of tokens
    token_losses: list[Tensor]  # for each micro-batch, the weighted loss of each scored position
    extra: dict[str, Tensor] = field(default_factory=dict)  # for `Task.metrics`; the same keys on every rank


@dataclass(frozen=True)
class TaskContext:
    """The parts of a run that a task may use."""

    model: ParallelModel
    loader: BatchLoader
    settings: TrainerSettings
    sampler: Sampler
    context: int  # the model's
    load_frozen: Callable[[str], ParallelModel]  # shards a checkpoint as the trained model is
    load_base: Callable[[], ParallelModel]  # the same for the weights of init_from, if the task `needs_base`


class Task(ABC):
    """A constructor only keeps its settings, since it also runs when a config is checked."""

    loss: Loss = CrossEntropy()  # what `model.backward` computes at each scored position
    steps_ahead = (
        2  # how early `prepare` runs, on another thread; 0: just before its step, on the main thread
    )
    needs_base = False  # it runs the weights of init_from until the end
    fits_data = True  # so a cross-entropy far above a uniform guess means that it has diverged
    generates = False  # it draws with `sampler`, and has no val/nelbo

    def open_data(
        self, data: Any, tokenizer: Tokenizer | None, start: ModelConfig | None, download: bool
    ) -> Corpus:
        """Open the `data` group. `tokenizer` and `start` are those of the model that the run starts from."""
        return data.open(inherited=tokenizer, download=download)

    def setup(self, run: TaskContext) -> None:  # noqa: B027
        """Load any reference or teacher model."""

    def prepare(self, loader: BatchLoader, step: int) -> list[Batch]:
        """Return this rank's micro-batches for a step, on the host."""
        return loader.batches(step)

    @abstractmethod
    def step(self, model: ParallelModel, batches: Sequence[Batch]) -> StepOutput:
        """Add the gradient of the summed loss to the model's `.grad`, without waiting for the device."""

    def metrics(self, totals: Mapping[str, float]) -> dict[str, float]:
        """Return further metrics of a step, from all ranks' totals of `loss`, `count` and each `extra`."""
        return {}

    def callbacks(self) -> list[Callback]:
        """Return what measures this task. They run before validation and logging."""
        return [LossBreakdown()]

    def fine_tuning_lr(self, width: int) -> float:
        """Return what `optimizer.lr=auto` stands for with `init_from`."""
        return scaling.fine_tuning_lr(width)

    def planned_batches(self, loader: BatchLoader, step: int) -> list[Batch]:
        """Return micro-batches as large as `prepare` makes them, without a model. A dry run counts their memory."""
        return self.prepare(loader, step)

    def passes(self, corpus: Corpus) -> tuple[int, int]:
        """Return how often a sequence goes through a network in its step: with gradients, and without."""
        return 1, 0
