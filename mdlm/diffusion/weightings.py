"""Weights for each masked token's cross-entropy. Unlike the schedule, they change what is optimised."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import Field

from mdlm.diffusion.schedules import Schedule
from mdlm.errors import Count


@dataclass(frozen=True)
class Masking:
    """How a batch was masked. Every array is (batch, length)."""

    schedule: Schedule
    t: np.ndarray
    rate: np.ndarray  # the probability with which each position was masked
    masked: np.ndarray
    segments: np.ndarray | None


class Weighting(ABC):
    def snap(self, t: np.ndarray) -> np.ndarray:
        """Return the times to mask at, given uniform ones."""
        return t

    @abstractmethod
    def weights(self, masking: Masking) -> np.ndarray:
        """Return (batch, length) weights, which are read only at the masked positions."""


class Elbo(Weighting):
    """Weights by m'/m over the range of m, so that a clipped schedule averages over its rates as a full one does."""

    def weights(self, masking: Masking) -> np.ndarray:
        low, high = masking.schedule.rate(np.array([0.0, 1.0]))
        return masking.schedule.slope(masking.t) / (masking.rate * (high - low))


@dataclass
class StepElbo(Weighting):
    """The NELBO of a sampler that takes `steps` steps (MD4, arXiv 2406.04329)."""

    steps: Count

    def snap(self, t: np.ndarray) -> np.ndarray:
        return np.ceil(t * self.steps) / self.steps

    def weights(self, masking: Masking) -> np.ndarray:
        rate = masking.schedule.rate
        low, high = rate(np.array([0.0, 1.0]))
        rise = rate(masking.t) - rate(np.maximum(masking.t - 1 / self.steps, 0))
        return self.steps * rise / (masking.rate * (high - low))


class Unweighted(Weighting):
    def weights(self, masking: Masking) -> np.ndarray:
        return np.ones_like(masking.rate)


@dataclass
class Cart(Weighting):
    """Dream's weighting: each visible token at distance d adds (p/2) (1-p)^(d-1)."""

    p: Annotated[float, Field(gt=0, le=1)]

    def weights(self, masking: Masking) -> np.ndarray:
        visible = ~masking.masked
        segments = masking.segments
        weights = np.zeros(visible.shape)
        for distance in range(1, visible.shape[1]):
            weight = self.p / 2 * (1 - self.p) ** (distance - 1)
            if weight < 1e-9:
                break
            together = True if segments is None else segments[:, distance:] == segments[:, :-distance]
            weights[:, distance:] += weight * (visible[:, :-distance] & together)
            weights[:, :-distance] += weight * (visible[:, distance:] & together)
        return weights
