"""Learning-rate schedules: the fraction of `optimizer.lr` that each step uses."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from mdlm.errors import Count, Fraction, Natural


@dataclass
class LRSchedule(ABC):
    warmup_steps: Natural

    def __call__(self, step: int, steps: int) -> float:
        """Steps count from 1. The first one already moves, and the last one is just above the floor."""
        if step <= self.warmup_steps:
            return step / self.warmup_steps
        return self.after_warmup((step - 1 - self.warmup_steps) / (steps - self.warmup_steps))

    @abstractmethod
    def after_warmup(self, progress: float) -> float: ...


@dataclass
class Constant(LRSchedule):
    def after_warmup(self, progress: float) -> float:
        return 1.0


@dataclass
class Linear(LRSchedule):
    floor: Fraction

    def after_warmup(self, progress: float) -> float:
        return 1 - (1 - self.floor) * progress


@dataclass
class Cosine(LRSchedule):
    floor: Fraction

    def after_warmup(self, progress: float) -> float:
        return self.floor + (1 - self.floor) * (1 + math.cos(math.pi * progress)) / 2


@dataclass
class WSD(LRSchedule):
    """Warms up, stays, then falls linearly over the last `decay_fraction` of the steps after warm-up."""

    floor: Fraction
    decay_fraction: Fraction

    def after_warmup(self, progress: float) -> float:
        if 1 - progress >= self.decay_fraction:
            return 1.0
        return self.floor + (1 - self.floor) * (1 - progress) / self.decay_fraction


_SHAPES: dict[str, Callable[[float], float]] = {
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
    "linear": lambda progress: 1 - progress,
    "1-sqrt": lambda progress: 1 - math.sqrt(progress),
}


@dataclass
class TorchDiffSchedule(LRSchedule):
    """Has a warm-up, a plateau and a shaped decay, which shrink to fit a short run."""

    floor: Fraction
    decay_steps: Count | None
    decay_ratio: Fraction | None
    shape: Literal["cosine", "linear", "1-sqrt"]

    def __call__(self, step: int, steps: int) -> float:
        warmup, decay = self._lengths(steps)
        done = max(1, step - 1) if warmup else step - 1  # the first step already moves
        if done < warmup:
            return done / warmup
        return self.after_warmup(max(0, done - steps + decay) / decay)

    def after_warmup(self, progress: float) -> float:
        return self.floor + (1 - self.floor) * _SHAPES[self.shape](progress)

    def _lengths(self, steps: int) -> tuple[int, int]:
        warmup = self.warmup_steps
        decay = self.decay_steps
        if decay is None:
            if self.decay_ratio is None:
                return warmup, max(1, steps - warmup)
            decay = max(1, int(self.decay_ratio * steps))
        if warmup + decay > steps:
            warmup = max(1, steps * warmup // (warmup + decay))
            decay = max(1, steps - warmup)
        return warmup, decay
