"""The interchangeable parts of a sampler: paces, orders and caches."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from mdlm.errors import Count, Fraction
from mdlm.sampling.network import Span


@dataclass(frozen=True)
class Move:
    """One step: reveal the best `count` candidates, and any other that scores `threshold` or more."""

    count: int
    threshold: float = math.inf
    remask: float = 0.0  # the probability that a token from an earlier step is masked again


@dataclass(frozen=True)
class Budget:
    """The tokens to generate before a span, in it, and in its whole sequence."""

    before: int
    tokens: int
    total: int

    def steps(self, total_steps: int | None) -> int:
        """Return the span's part of the sequence's steps, and at least one. None stands for a step a token."""
        total_steps = total_steps or self.total
        first = total_steps * self.before // self.total
        last = total_steps * (self.before + self.tokens) // self.total
        return max(1, last - first)


class Pace(ABC):
    """Decides how many tokens each step reveals."""

    @abstractmethod
    def moves(self, budget: Budget, masks: Callable[[], int], random: Generator) -> Iterator[Move]:
        """Yield moves that leave no mask in a span. `masks()` counts those that are left."""


@dataclass(frozen=True)
class Even(Pace):
    """Equal numbers (LLaDA). One a step in random order is the first-hitting sampler (arXiv 2409.02908)."""

    steps: Count | None = None

    def moves(self, budget: Budget, masks: Callable[[], int], random: Generator) -> Iterator[Move]:
        for steps_left in range(min(budget.steps(self.steps), budget.tokens), 0, -1):
            yield Move(math.ceil(masks() / steps_left))


@dataclass(frozen=True)
class Ancestral(Pace):
    """Each token at a uniformly drawn step (MDLM). A step that reveals nothing costs no forward pass."""

    steps: Count | None = None

    def moves(self, budget: Budget, masks: Callable[[], int], random: Generator) -> Iterator[Move]:
        revealed_at = random.integers(budget.steps(self.steps), size=budget.tokens)
        return map(Move, np.unique(revealed_at, return_counts=True)[1].tolist())


@dataclass(frozen=True)
class Threshold(Pace):
    """All candidates that score high enough, and always the best one (Fast-dLLM, arXiv 2505.22618)."""

    threshold: Fraction

    def moves(self, budget: Budget, masks: Callable[[], int], random: Generator) -> Iterator[Move]:
        while masks():
            yield Move(1, self.threshold)


@dataclass(frozen=True)
class Remasking(Pace):
    """Ancestral steps that also mask generated tokens again (ReMDM, arXiv 2503.00307)."""

    steps: Count | None
    cap: Fraction
    rescale: Fraction

    def moves(self, budget: Budget, masks: Callable[[], int], random: Generator) -> Iterator[Move]:
        steps = budget.steps(self.steps)
        for steps_left in range(steps, 0, -1):
            rate = steps_left / steps
            next_rate = (steps_left - 1) / steps
            # The largest probability of remasking that keeps the masking rate on schedule.
            largest = min(1, next_rate / (1 - rate)) if rate < 1 else 1
            remask = min(self.cap, self.rescale * largest)
            stay = max(0, next_rate - remask * (1 - rate)) / rate
            yield Move(random.binomial(masks(), 1 - stay), remask=remask)


class Order(ABC):
    """Decides which candidates are revealed first. Only the random order samples the model's distribution."""

    blind = False  # True: positions are taken at random, so only those to reveal need logits

    @abstractmethod
    def scores(self, logits: Tensor, candidates: Tensor) -> Tensor:
        """Map (n, vocabulary) logits before temperature and (n,) candidates to (n,) scores in [0, 1]."""


@dataclass(frozen=True)
class Random(Order):
    blind = True

    def scores(self, logits: Tensor, candidates: Tensor) -> Tensor:
        return logits.new_zeros(len(logits))


@dataclass(frozen=True)
class Confidence(Order):
    """Scores by the candidate's probability (LLaDA)."""

    def scores(self, logits: Tensor, candidates: Tensor) -> Tensor:
        return logits.softmax(-1).gather(1, candidates[:, None])[:, 0]


@dataclass(frozen=True)
class Margin(Order):
    """Scores by the highest probability less the second (Dream)."""

    def scores(self, logits: Tensor, candidates: Tensor) -> Tensor:
        first, second = logits.softmax(-1).topk(2).values.unbind(-1)
        return first - second


@dataclass(frozen=True)
class Entropy(Order):
    """Scores by exp(-entropy) (Dream)."""

    def scores(self, logits: Tensor, candidates: Tensor) -> Tensor:
        return torch.exp(-torch.special.entr(logits.softmax(-1)).sum(-1))


class Caching(ABC):
    """Decides which keys and values are kept between the steps of a span."""

    @abstractmethod
    def recomputed(self, span: Span) -> range:
        """Return the positions to run at each step but the span's first, which refreshes all that is stale."""


@dataclass(frozen=True)
class NoCache(Caching):
    def recomputed(self, span: Span) -> range:
        return span.window


@dataclass(frozen=True)
class ExactCache(Caching):
    """Keeps the keys that cannot change: those of earlier blocks, and none under full attention."""

    def recomputed(self, span: Span) -> range:
        return span.block


@dataclass(frozen=True)
class PrefixCache(Caching):
    """Keeps the keys before the span (Fast-dLLM). Under full attention that is an approximation."""

    def recomputed(self, span: Span) -> range:
        return range(span.decoded.start, span.window.stop)


@dataclass(frozen=True)
class DualCache(Caching):
    """Keeps the keys before and after the span (Fast-dLLM)."""

    def recomputed(self, span: Span) -> range:
        return span.decoded
