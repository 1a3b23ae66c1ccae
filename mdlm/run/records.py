"""Which run this is to a tracker, and which trackers record it."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mdlm.checkpoint.folders import Manifest
from mdlm.data import RowStream
from mdlm.parallel.world import World
from mdlm.run.folder import without_secrets
from mdlm.run.setup import Setup
from mdlm.run.start import Start
from mdlm.tracking import Guarded, LocalTracker, Run, TerminalTracker, Tracker, Trackers


def identify(setup: Setup, run_dir: Path, root: Path, start: Start) -> Run:
    """Only a run that continues from a checkpoint of its own keeps its id."""
    own = start.weights if start.whole_state and start.weights and start.weights.parent == root else None
    return Run(
        id=(own and Manifest.read(own).run_id) or secrets.token_hex(6),
        name=without_secrets(setup.run.name) or run_dir.resolve().name,
        group=setup.run.group,
        tags=setup.run.tags,
        config=without_secrets(setup.config),
        folder=run_dir,
        done_steps=start.done_steps,
    )


@contextmanager
def opened(setup: Setup, run: Run, stream: RowStream, world: World) -> Iterator[Tracker]:
    trackers: list[Tracker] = []
    if world.is_main:
        trackers += [
            TerminalTracker(run.done_steps, stream.steps, stream.tokens(stream.steps)),
            LocalTracker(),
        ]
        if run.done_steps < stream.steps:
            trackers += [Guarded(name, tracker) for name, tracker in setup.trackers.items()]
    tracker, failed = Trackers(trackers), True
    tracker.open(run)
    try:
        yield tracker
        failed = False
    finally:
        tracker.close(failed)
