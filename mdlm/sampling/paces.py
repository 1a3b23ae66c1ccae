"""How many tokens each step reveals."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from mdlm.errors import Count, Fraction


@dataclass(frozen=True)
class Move:
    """Reveal the best `count` candidates, and any other that scores `threshold` or more."""

    count: int
    threshold: float = math.inf
    remask: float = 0.0  # the probability that a token from an earlier move is masked again


@dataclass(frozen=True)
class Share:
    """A span's part of its row."""

    before: int  # tokens generated in earlier spans
    tokens: int
    total: int

    def steps(self, of_row: int | None) -> int:
        """Its part of the row's steps, and at least one. None stands for a step a token."""
        of_row = of_row or self.total
        return max(1, of_row * (self.before + self.tokens) // self.total - of_row * self.before // self.total)


class Pace(ABC):
    @abstractmethod
    def moves(self, share: Share, masks: Callable[[], int], random: np.random.Generator) -> Iterator[Move]:
        """Moves that leave no mask in a span. `masks()` counts those that are left."""


@dataclass(frozen=True)
class Even(Pace):
    """Equal numbers (LLaDA). One a step in random order is the first-hitting sampler (arXiv 2409.02908)."""

    steps: Count | None = None

    def moves(self, share: Share, masks: Callable[[], int], random: np.random.Generator) -> Iterator[Move]:
        for steps_left in range(min(share.steps(self.steps), share.tokens), 0, -1):
            yield Move(math.ceil(masks() / steps_left))


@dataclass(frozen=True)
class Ancestral(Pace):
    """The reverse of the masking process (MDLM), in which each token is revealed at a uniform step.

    A step that reveals nothing would leave the network's input as it is, so it costs no forward pass.
    """

    steps: Count | None = None

    def moves(self, share: Share, masks: Callable[[], int], random: np.random.Generator) -> Iterator[Move]:
        revealed_at = random.integers(share.steps(self.steps), size=share.tokens)
        return map(Move, np.unique(revealed_at, return_counts=True)[1].tolist())


@dataclass(frozen=True)
class Threshold(Pace):
    """All that score high enough, and always the best one, so that it ends (Fast-dLLM, arXiv 2505.22618)."""

    threshold: Fraction

    def moves(self, share: Share, masks: Callable[[], int], random: np.random.Generator) -> Iterator[Move]:
        while masks():
            yield Move(1, self.threshold)


@dataclass(frozen=True)
class Remasking(Pace):
    """Ancestral steps that also mask generated tokens again (ReMDM, arXiv 2503.00307).

    The probability is `rescale` times the largest that keeps the masking rate on schedule, and at most `cap`.
    """

    steps: Count | None
    cap: Fraction
    rescale: Fraction

    def moves(self, share: Share, masks: Callable[[], int], random: np.random.Generator) -> Iterator[Move]:
        steps = share.steps(self.steps)
        for steps_left in range(steps, 0, -1):
            rate, next_rate = steps_left / steps, (steps_left - 1) / steps
            largest = min(1, next_rate / (1 - rate)) if rate < 1 else 1
            remask = min(self.cap, self.rescale * largest)
            stay = max(0, next_rate - remask * (1 - rate)) / rate
            yield Move(random.binomial(masks(), 1 - stay), remask=remask)
