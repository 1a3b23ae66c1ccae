"""Keeps a tracker that fails, lags or hangs from touching the run."""

import logging
import queue
import threading
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from mdlm.tracking.tracker import Run, Table, Tracker

log = logging.getLogger(__name__)

_BACKLOG = 10_000  # calls; past this, new ones are dropped
_HEAD_START = 15  # seconds


class AsyncTracker(Tracker):
    """Calls reach the tracker in order, on a thread of its own."""

    def __init__(self, name: str, tracker: Tracker) -> None:
        self.name, self.tracker = name, tracker
        self.calls: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self.warned: set[str] = set()
        self.opened = threading.Event()

    def open(self, run: Run) -> None:
        self.thread = threading.Thread(target=self._work, args=(run,), name=self.name, daemon=True)
        self.thread.start()
        # Opening imports a large package, which is not safe beside another thread's imports.
        self.opened.wait(min(_HEAD_START, self.tracker.patience))

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        self._send(lambda: self.tracker.log(step, metrics))

    def table(self, step: int, name: str, table: Table) -> None:
        self._send(lambda: self.tracker.table(step, name, table))

    def samples(self, step: int, samples: Sequence[tuple[str, str]]) -> None:
        self._send(lambda: self.tracker.samples(step, samples))

    def image(self, step: int, name: str, picture: np.ndarray) -> None:
        self._send(lambda: self.tracker.image(step, name, picture))

    def close(self, failed: bool) -> None:
        self.calls.put(lambda: self.tracker.close(failed))
        self.calls.put(None)
        self.thread.join(self.tracker.patience)
        if self.thread.is_alive():
            self._warn(f"did not finish in {self.tracker.patience:g} s, and was left behind")

    def _send(self, call: Callable[[], None]) -> None:
        if self.calls.qsize() < _BACKLOG:
            self.calls.put(call)
        elif self.thread.is_alive():
            self._warn("is too far behind, and misses some steps")

    def _work(self, run: Run) -> None:
        started = self._attempt(lambda: self.tracker.open(run), "could not start")
        self.opened.set()
        while started and (call := self.calls.get()):
            self._attempt(call, "failed")

    def _attempt(self, call: Callable[[], None], trouble: str) -> bool:
        try:
            call()
        except (Exception, SystemExit) as error:
            self._warn(trouble, f" ({type(error).__name__}: {error})")
            return False
        return True

    def _warn(self, trouble: str, cause: str = "") -> None:
        if trouble not in self.warned:
            self.warned.add(trouble)
            log.warning(f"The {self.name} tracker {trouble}{cause}. metrics.jsonl is not affected.")
