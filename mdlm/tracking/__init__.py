"""Where a run's numbers and samples go."""

from mdlm.tracking.local import LocalTracker, read_metrics
from mdlm.tracking.speed import Speedometer
from mdlm.tracking.terminal import TerminalTracker
from mdlm.tracking.tracker import Tracker, Trackers

__all__ = ["LocalTracker", "Speedometer", "TerminalTracker", "Tracker", "Trackers", "read_metrics"]
