"""Whether a run has been asked to save and stop."""

import time

from mdlm.parallel.world import DistContext

SIGNAL = "a signal"
TIME_LIMIT = "trainer.max_hours"
_REASONS = (None, TIME_LIMIT, SIGNAL)  # the later one wins


class StopCondition:
    def __init__(self, world: DistContext, max_hours: float | None) -> None:
        self.world = world
        self.max_hours = max_hours
        self.started = time.monotonic()
        self.was_signalled = False

    def note_signal(self) -> None:
        self.was_signalled = True

    def reason(self) -> str | None:
        """Return the same reason on every rank, whichever of them got the signal."""
        reason = None
        if self.max_hours is not None and time.monotonic() - self.started > 3600 * self.max_hours:
            reason = TIME_LIMIT
        if self.was_signalled:
            reason = SIGNAL
        return _REASONS[self.world.max(_REASONS.index(reason))]
