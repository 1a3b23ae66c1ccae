"""What a masked token's cross-entropy counts for. Unlike the schedule, this changes what is optimised."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import Field

from mdlm.diffusion.schedules import Schedule
from mdlm.errors import Count


@dataclass(frozen=True)
class Masking:
    """How rows were masked. Every array is (rows, length)."""

    schedule: Schedule
    t: np.ndarray
    rate: np.ndarray  # the probability with which each position was masked
    masked: np.ndarray
    segments: np.ndarray | None


class Weighting(ABC):
    def snap(self, t: np.ndarray) -> np.ndarray:
        """The times to mask at, given uniform ones."""
        return t

    @abstractmethod
    def weights(self, masking: Masking) -> np.ndarray:
        """(rows, length); read only at masked positions."""


class Elbo(Weighting):
    """m'/m over the range of m, so that a clipped schedule averages over its rates as a full one does."""

    def weights(self, masking: Masking) -> np.ndarray:
        low, high = masking.schedule.rate(np.array([0.0, 1.0]))
        return masking.schedule.slope(masking.t) / (masking.rate * (high - low))


@dataclass
class StepElbo(Weighting):
    """The bound for a sampler that takes `steps` steps (MD4, arXiv 2406.04329)."""

    steps: Count

    def snap(self, t: np.ndarray) -> np.ndarray:
        return np.ceil(t * self.steps) / self.steps

    def weights(self, masking: Masking) -> np.ndarray:
        rate, t = masking.schedule.rate, masking.t
        low, high = rate(np.array([0.0, 1.0]))
        return (
            self.steps * (rate(t) - rate(np.maximum(t - 1 / self.steps, 0))) / (masking.rate * (high - low))
        )


class Unweighted(Weighting):
    def weights(self, masking: Masking) -> np.ndarray:
        return np.ones_like(masking.rate)


@dataclass
class Cart(Weighting):
    """Dream's weighting: each visible token at distance d adds (p/2) (1-p)^(d-1)."""

    p: Annotated[float, Field(gt=0, le=1)]

    def weights(self, masking: Masking) -> np.ndarray:
        visible, segments = ~masking.masked, masking.segments
        weights = np.zeros(visible.shape)
        for distance in range(1, visible.shape[1]):
            share = self.p / 2 * (1 - self.p) ** (distance - 1)
            if share < 1e-9:
                break
            together = True if segments is None else segments[:, distance:] == segments[:, :-distance]
            weights[:, distance:] += share * (visible[:, :-distance] & together)
            weights[:, :-distance] += share * (visible[:, distance:] & together)
        return weights
