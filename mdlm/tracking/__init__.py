"""Records a run's metrics and samples."""

from mdlm.core.metrics import read_metrics
from mdlm.tracking.local import DIAGNOSTICS, LocalTracker, TerminalTracker
from mdlm.tracking.services import AimTracker, TensorBoardTracker, WandbTracker
from mdlm.tracking.throughput import ThroughputMeter
from mdlm.tracking.tracker import AsyncTracker, Run, Samples, Table, Tracker, Trackers

__all__ = [
    "DIAGNOSTICS",
    "AimTracker",
    "AsyncTracker",
    "LocalTracker",
    "Run",
    "Samples",
    "Table",
    "TensorBoardTracker",
    "TerminalTracker",
    "ThroughputMeter",
    "Tracker",
    "Trackers",
    "WandbTracker",
    "read_metrics",
]
