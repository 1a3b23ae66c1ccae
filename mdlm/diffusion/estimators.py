"""Estimators of a completion's log-probability. Each is a weighted sum over masked views of the completion.

Shapes: V views, L tokens of the prompt and the completion.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from mdlm.errors import Count, Fraction, Positive

GIVEN = 0  # the turn of a prompt's token. A completion's has the forward pass that drew it, from 1.
NEVER_DRAWN = -1  # the sampler stopped before it, so it stays masked
_UNIFORM_SHARE = 0.1  # of the sampled views, which bounds their weights


@dataclass(frozen=True)
class Completion:
    """A prompt and its whole canvas, also after the first end token. Each array is (L,)."""

    tokens: np.ndarray
    turns: np.ndarray
    confidences: np.ndarray | None = (
        None  # how sure the model was of each token, from 0 to 1, if that is known
    )

    @property
    def drawn(self) -> np.ndarray:
        return self.turns > GIVEN

    @property
    def never_drawn(self) -> np.ndarray:
        return self.turns == NEVER_DRAWN


@dataclass(frozen=True)
class Views:
    """The estimate is the sum of `weights` × the log-probability of each token, given those that are not masked."""

    tokens: np.ndarray  # (L,)
    masked: np.ndarray  # (V, L) bool
    weights: np.ndarray  # (V, L), and 0 where a token is not scored

    def estimate(self, log_probs: np.ndarray) -> float:
        return float((self.weights * log_probs).sum())


class Estimator(ABC):
    reads_log_probs = False  # whether `gradient_weights` does

    @abstractmethod
    def views(self, completion: Completion, block: int, random: Generator) -> Views:
        """`block` is the length of the model's blocks. Each is denoised given the clean ones before it."""

    @abstractmethod
    def count(self, length: int) -> int:
        """Return the most views that a completion of this length has."""

    def gradient_weights(self, views: Views, log_probs: np.ndarray | None, advantage: float) -> np.ndarray:
        """Return the derivative of what is optimised with respect to each log-probability, (V, L)."""
        return views.weights


@dataclass(frozen=True)
class Trajectory(Estimator):
    """The probability of the sampler's own steps: a view for each forward pass, which scores what that pass drew.

    Of more than `max_views` passes, it takes a sample.
    """

    max_views: Count

    def views(self, completion: Completion, block: int, random: Generator) -> Views:
        # Blocks do not see each other's masks, so the first passes of all blocks share a view, and so on.
        ranks = np.zeros(len(completion.tokens), np.int64)
        for drawn in _by_block(completion.drawn, block):
            ranks[drawn] = 1 + np.unique(completion.turns[drawn], return_inverse=True)[1]
        passes = np.arange(1, ranks.max() + 1)
        weights = np.ones(len(passes))
        if len(passes) > self.max_views:
            # Importance sampling, which stays unbiased. A token's gradient is in proportion to 1 - p.
            doubts = None if completion.confidences is None else 1.001 - completion.confidences
            shares = np.bincount(ranks, doubts)[1:]
            shares = (1 - _UNIFORM_SHARE) * shares / shares.sum() + _UNIFORM_SHARE / len(passes)
            points = (np.arange(self.max_views) + random.random()) / self.max_views
            draws = np.bincount(shares.cumsum()[:-1].searchsorted(points), minlength=len(passes))
            weights = draws / (self.max_views * shares)
        chosen = passes[weights > 0, None]
        masked = (ranks >= chosen) | completion.never_drawn
        return Views(completion.tokens, masked, (ranks == chosen) * weights[weights > 0, None])

    def count(self, length: int) -> int:
        return min(length, self.max_views)


@dataclass(frozen=True)
class Elbo(Estimator):
    """The ELBO, from pairs of complementary masks (ESPO, arXiv 2512.03759)."""

    draws: Count

    def views(self, completion: Completion, block: int, random: Generator) -> Views:
        weights = np.zeros((self.draws, 2, len(completion.tokens)))
        for drawn in _by_block(completion.drawn, block):
            # The number of masks is uniform from 0 to all, and the draws take a stratum each.
            shares = (random.permutation(self.draws) + random.random(self.draws)) / self.draws
            for pair, share in zip(weights, shares, strict=True):
                halves = np.split(random.permutation(drawn), [int(share * (len(drawn) + 1))])
                for view, half in zip(pair, halves, strict=True):
                    view[half] = (len(drawn) + 1) / max(len(half), 1) / (2 * self.draws)
        by_view = weights.reshape(2 * self.draws, -1)
        return Views(completion.tokens, (by_view > 0) | completion.never_drawn, by_view)

    def count(self, length: int) -> int:
        return 2 * self.draws


@dataclass(frozen=True)
class Sandwich(Elbo):
    """A negative advantage pushes down the mean of the ELBO and an upper bound (SPG, arXiv 2510.09541).

    The upper bound is the sum over tokens of log E[weight × p^exponent] / exponent.
    """

    exponent: Positive
    reads_log_probs = True

    def gradient_weights(self, views: Views, log_probs: np.ndarray | None, advantage: float) -> np.ndarray:
        if advantage >= 0 or log_probs is None:
            return views.weights
        terms = views.weights * np.exp(self.exponent * np.maximum(log_probs, -300 / self.exponent))
        totals = terms.sum(axis=0)
        return (views.weights + terms / np.where(totals > 0, totals, 1)) / 2


@dataclass(frozen=True)
class OnePass(Estimator):
    """All of the completion masked at once, and a part of the prompt (d1, arXiv 2504.12216)."""

    prompt_masking: Fraction

    def views(self, completion: Completion, block: int, random: Generator) -> Views:
        masked = (completion.turns != GIVEN) | (random.random(len(completion.tokens)) < self.prompt_masking)
        return Views(completion.tokens, masked[None], completion.drawn[None].astype(float))

    def count(self, length: int) -> int:
        return 1


def _by_block(chosen: np.ndarray, block: int) -> list[np.ndarray]:
    """Return the chosen positions of each block that has any."""
    positions = np.flatnonzero(chosen)
    return np.split(positions, 1 + np.flatnonzero(np.diff(positions // block)))
