"""The interface of all that a run does besides its optimiser steps: logging, validating, saving and so on."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mdlm.batch import Batch
    from mdlm.tracking import Table
    from mdlm.training.trainer import Trainer


@dataclass(frozen=True)
class Step:
    """What a callback puts into `metrics` and `tables` goes to every tracker, if the step is logged."""

    number: int  # 1 is the first update
    batches: Sequence["Batch"]  # this rank's micro-batches, on the host
    logged: bool
    validated: bool
    metrics: dict[str, float] = field(default_factory=dict)
    tables: dict[str, "Table"] = field(default_factory=dict)


class Callback:
    """Every rank calls each method, in the order of `trainer.callbacks`."""

    def running(self, trainer: "Trainer") -> AbstractContextManager[None]:
        """Return a context in which the whole loop runs."""
        return nullcontext()

    def due(self, step: Step) -> bool:
        """Return whether `during` and `after` are called for this step."""
        return True

    def during(self, step: Step, trainer: "Trainer") -> AbstractContextManager[None]:
        """Return a context in which the step's forward passes, backward passes and update run."""
        return nullcontext()

    def after(self, step: Step, trainer: "Trainer") -> None:
        """Act on a finished step. No callback has a hook on the model by now, so this one may run it."""
