"""The interface of a diagnostic."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path

from mdlm.batch import Batch
from mdlm.feed import Feed
from mdlm.learner import Learner
from mdlm.tracking import Speedometer, Table


@dataclass(frozen=True)
class Subject:
    """The run that is watched."""

    learner: Learner
    feed: Feed
    speedometer: Speedometer  # pause it for work that is not training
    folder: Path  # for files; it may not exist yet


@dataclass(frozen=True)
class Step:
    """What a diagnostic puts into `metrics` and `tables` goes to every tracker, if the step is logged."""

    number: int
    batches: Sequence[Batch]  # this rank's, on the host
    logged: bool
    validated: bool
    metrics: dict[str, float] = field(default_factory=dict)
    tables: dict[str, Table] = field(default_factory=dict)


class Diagnostic(ABC):
    """All ranks call it alike."""

    @abstractmethod
    def due(self, step: Step) -> bool:
        """A step that is not due runs as if the diagnostic were not there."""

    def during(self, step: Step, subject: Subject) -> AbstractContextManager[None]:
        """The forward passes, the backward passes and the optimiser's step run inside."""
        return nullcontext()

    def after(self, step: Step, subject: Subject) -> None:  # noqa: B027
        """The place to run the model: by now no other diagnostic has a hook on it."""

    def check(self, device_type: str) -> None:  # noqa: B027
        """Before any work, raise a `UserError` if it cannot run there."""


@contextmanager
def watching(diagnostics: Sequence[Diagnostic], subject: Subject, step: Step) -> Iterator[None]:
    due = [diagnostic for diagnostic in diagnostics if diagnostic.due(step)]
    with ExitStack() as stack:
        for diagnostic in due:
            stack.enter_context(diagnostic.during(step, subject))
        yield
    for diagnostic in due:
        diagnostic.after(step, subject)
