"""The interface between the trainer and what it optimises."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from mdlm.batch import Batch
from mdlm.loss import CrossEntropy, Loss
from mdlm.parallel.model import ParallelModel
from mdlm.training.loader import BatchLoader


@dataclass(frozen=True)
class StepOutput:
    """Sums over this rank's sequences, as scalars on its device. The trainer adds up those of all ranks."""

    loss: Tensor
    count: Tensor  # what the loss and its gradient are divided by, such as the number of tokens
    token_losses: list[Tensor]  # for each micro-batch, the weighted loss of each scored position
    extra: dict[str, Tensor] = field(default_factory=dict)  # for `Task.metrics`; the same keys on every rank


class Task(ABC):
    """A constructor only keeps its settings, since it also runs when a config is checked."""

    loss: Loss = CrossEntropy()  # what `model.backward` computes at each scored position
    steps_ahead = (
        2  # how early `prepare` runs, on another thread; 0: just before its step, on the main thread
    )

    def setup(self, load_frozen: Callable[[str], ParallelModel]) -> None:  # noqa: B027
        """Load any reference or teacher model. `load_frozen(checkpoint)` shards it as the trained one is."""

    def prepare(self, loader: BatchLoader, step: int) -> list[Batch]:
        """Return this rank's micro-batches for a step, on the host."""
        return loader.batches(step)

    @abstractmethod
    def step(self, model: ParallelModel, batches: Sequence[Batch]) -> StepOutput:
        """Add the gradient of the summed loss to the model's `.grad`, without waiting for the device."""

    def metrics(self, totals: Mapping[str, float]) -> dict[str, float]:
        """Return further metrics of a step, from all ranks' totals of `loss`, `count` and each `extra`."""
        return {}
