"""The interface of a diagnostic."""

from abc import ABC, abstractmethod
from pathlib import Path

from mdlm.core.callback import Callback, Step


class Diagnostic(Callback, ABC):
    """A callback that the `diagnostics` group names. It runs before validation and logging.

    Wrap work that is not training in `trainer.meter.paused()`, and run the model inside `trainer.inference()`.
    """

    folder: Path  # in the run's folder, for any files; it may not exist yet

    @abstractmethod
    def due(self, step: Step) -> bool:
        """A step that is not due runs as if the diagnostic were not there."""

    def check(self, device_type: str) -> None:
        """Before any work, raise a `UserError` if it cannot run there."""
