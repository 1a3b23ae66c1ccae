"""The interface of a tracker."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence


class Tracker(ABC):
    @abstractmethod
    def log(self, step: int, metrics: Mapping[str, float]) -> None: ...

    @abstractmethod
    def samples(self, step: int, samples: Sequence[tuple[str, str]]) -> None:
        """Pairs of a prompt and its continuation."""

    @abstractmethod
    def close(self) -> None: ...


class Trackers(Tracker):
    """Any number of trackers as one. Every rank but the first has none."""

    def __init__(self, trackers: Sequence[Tracker]) -> None:
        self.trackers = trackers

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        for tracker in self.trackers:
            tracker.log(step, metrics)

    def samples(self, step: int, samples: Sequence[tuple[str, str]]) -> None:
        for tracker in self.trackers:
            tracker.samples(step, samples)

    def close(self) -> None:
        for tracker in self.trackers:
            tracker.close()
