"""Which candidates are revealed first. Any order but the random one no longer samples the model's p(text)."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor


class Order(ABC):
    blind = False  # positions are taken at random, so only those to reveal need logits

    @abstractmethod
    def scores(self, logits: Tensor, candidates: Tensor) -> Tensor:
        """(n, vocabulary) before temperature, and (n,), to (n,) scores in [0, 1]."""


@dataclass(frozen=True)
class Random(Order):
    blind = True

    def scores(self, logits: Tensor, candidates: Tensor) -> Tensor:
        return logits.new_zeros(len(logits))


@dataclass(frozen=True)
class Confidence(Order):
    """The candidate's probability (LLaDA)."""

    def scores(self, logits: Tensor, candidates: Tensor) -> Tensor:
        return logits.softmax(-1).gather(1, candidates[:, None])[:, 0]


@dataclass(frozen=True)
class Margin(Order):
    """The highest probability less the second (Dream)."""

    def scores(self, logits: Tensor, candidates: Tensor) -> Tensor:
        first, second = logits.softmax(-1).topk(2).values.unbind(-1)
        return first - second


@dataclass(frozen=True)
class Entropy(Order):
    """Lowest entropy first (Dream), as exp(-entropy)."""

    def scores(self, logits: Tensor, candidates: Tensor) -> Tensor:
        return torch.exp(-torch.special.entr(logits.softmax(-1)).sum(-1))


def ranks(scores: np.ndarray) -> np.ndarray:
    """0 for the best. Scores that differ only by rounding share a rank.

    On an empty canvas all positions score alike, and rounding, which changes with the batch, must not decide.
    """
    falling = np.argsort(-scores)
    drops = -np.diff(scores[falling], prepend=scores.max()) > 1e-5 * scores[falling] + 1e-8
    return np.cumsum(drops)[np.argsort(falling)]
