"""Where a run's numbers and samples go. A tracker's own package is imported only when it is opened."""

from mdlm.core.metrics import read_metrics
from mdlm.tracking.aim import AimTracker
from mdlm.tracking.asynchronous import AsyncTracker
from mdlm.tracking.local import DIAGNOSTICS, LocalTracker
from mdlm.tracking.tensorboard import TensorBoardTracker
from mdlm.tracking.terminal import TerminalTracker
from mdlm.tracking.throughput import ThroughputMeter
from mdlm.tracking.tracker import Run, Samples, Table, Tracker, Trackers
from mdlm.tracking.wandb import WandbTracker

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
