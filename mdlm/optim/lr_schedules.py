"""Learning-rate schedules: the share of `optimizer.lr` that each step uses."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

from mdlm.errors import Fraction, Natural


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
    """Warm up, stay, then fall linearly over the last `decay_fraction` of the steps after warm-up."""

    floor: Fraction
    decay_fraction: Fraction

    def after_warmup(self, progress: float) -> float:
        if 1 - progress >= self.decay_fraction:
            return 1.0
        return self.floor + (1 - self.floor) * (1 - progress) / self.decay_fraction
