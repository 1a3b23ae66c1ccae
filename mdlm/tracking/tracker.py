"""The interface of a tracker, and the wrappers through which a run calls its trackers."""

import logging
import queue
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

log = logging.getLogger(__name__)

Table = Sequence[Mapping[str, str | float]]  # rows, each with the same columns
Samples = Sequence[tuple[str, str]] | np.ndarray  # prompts and their continuations, or one picture

SEPARATOR = f"\n{'-' * 40}\n"  # between samples, and between the rows of a table
_BACKLOG = 10_000  # calls; past this, new ones are dropped
_OPEN_SECONDS = 15


@dataclass(frozen=True)
class Run:
    id: str  # stays the same across resumes
    name: str
    group: str | None
    tags: Sequence[str]
    config: Mapping[str, Any]  # as it is stored: without secrets, or values from the environment
    folder: Path
    done_steps: int  # whatever was recorded after this step is about to be run again


class Tracker(ABC):
    """Only the first rank opens one. A constructor only checks its settings, since dry runs call it too."""

    patience: float = 60  # seconds that a finished run waits for it to catch up

    def open(self, run: Run) -> None: ...  # noqa: B027

    @abstractmethod
    def log(self, step: int, metrics: Mapping[str, float]) -> None: ...

    def table(self, step: int, name: str, table: Table) -> None: ...  # noqa: B027

    def samples(self, step: int, samples: Sequence[tuple[str, str]]) -> None:
        self.table(step, "samples", [{"prompt": prompt, "continuation": text} for prompt, text in samples])

    def image(self, step: int, name: str, picture: np.ndarray) -> None:  # noqa: B027
        """Record a (height, width) picture of uint8 shades of grey."""

    def show(self, step: int, samples: Samples) -> None:
        if isinstance(samples, np.ndarray):
            self.image(step, "samples", samples)
        else:
            self.samples(step, samples)

    def close(self, failed: bool) -> None: ...  # noqa: B027


class _Forwarder(Tracker):
    """Passes every call on to other trackers."""

    @abstractmethod
    def forward(self, call: Callable[[Tracker], None]) -> None: ...

    def open(self, run: Run) -> None:
        self.forward(lambda tracker: tracker.open(run))

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        self.forward(lambda tracker: tracker.log(step, metrics))

    def table(self, step: int, name: str, table: Table) -> None:
        self.forward(lambda tracker: tracker.table(step, name, table))

    def samples(self, step: int, samples: Sequence[tuple[str, str]]) -> None:
        self.forward(lambda tracker: tracker.samples(step, samples))

    def image(self, step: int, name: str, picture: np.ndarray) -> None:
        self.forward(lambda tracker: tracker.image(step, name, picture))

    def close(self, failed: bool) -> None:
        self.forward(lambda tracker: tracker.close(failed))


class Trackers(_Forwarder):
    """Any number of trackers as one. Every rank but the first has none."""

    def __init__(self, trackers: Sequence[Tracker]) -> None:
        self.trackers = trackers

    def forward(self, call: Callable[[Tracker], None]) -> None:
        for tracker in self.trackers:
            call(tracker)


class AsyncTracker(_Forwarder):
    """Runs a tracker on a thread of its own, so that its failure or its delay costs the run only a warning."""

    def __init__(self, name: str, tracker: Tracker) -> None:
        self.name = name
        self.tracker = tracker
        self.calls: queue.SimpleQueue[Callable[[Tracker], None] | None] = queue.SimpleQueue()
        self.warned: set[str] = set()
        self.opened = threading.Event()

    def open(self, run: Run) -> None:
        self.thread = threading.Thread(target=self._work, args=(run,), name=self.name, daemon=True)
        self.thread.start()
        # Opening imports a large package, which is not safe beside another thread's imports.
        self.opened.wait(min(_OPEN_SECONDS, self.tracker.patience))

    def forward(self, call: Callable[[Tracker], None]) -> None:
        if self.calls.qsize() < _BACKLOG:
            self.calls.put(call)
        elif self.thread.is_alive():
            self._warn("is too far behind, and misses some steps")

    def close(self, failed: bool) -> None:
        self.calls.put(lambda tracker: tracker.close(failed))
        self.calls.put(None)
        self.thread.join(self.tracker.patience)
        if self.thread.is_alive():
            self._warn(f"did not finish in {self.tracker.patience:g} s, and was left behind")

    def _work(self, run: Run) -> None:
        started = self._attempt(lambda tracker: tracker.open(run), "could not start")
        self.opened.set()
        while started and (call := self.calls.get()):
            self._attempt(call, "failed")

    def _attempt(self, call: Callable[[Tracker], None], trouble: str) -> bool:
        try:
            call(self.tracker)
        except (Exception, SystemExit) as error:
            self._warn(trouble, f" ({type(error).__name__}: {error})")
            return False
        return True

    def _warn(self, trouble: str, cause: str = "") -> None:
        if trouble not in self.warned:
            self.warned.add(trouble)
            log.warning(f"The {self.name} tracker {trouble}{cause}. metrics.jsonl is not affected.")


def as_text(table: Table) -> str:
    return SEPARATOR.join("\n".join(f"{column}: {value}" for column, value in row.items()) for row in table)
