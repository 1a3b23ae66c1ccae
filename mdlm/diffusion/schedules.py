"""Masking schedules. All that run from 0 to 1 estimate the same NELBO, and differ only in variance."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import Field

from mdlm.errors import Fraction, Positive, UserError


class Schedule(ABC):
    @abstractmethod
    def rate(self, t: np.ndarray) -> np.ndarray:
        """Return m(t), the probability that a token is masked, rising over t in [0, 1]."""

    @abstractmethod
    def slope(self, t: np.ndarray) -> np.ndarray:
        """Return m'(t)."""


@dataclass
class Linear(Schedule):
    def rate(self, t: np.ndarray) -> np.ndarray:
        return t

    def slope(self, t: np.ndarray) -> np.ndarray:
        return np.ones_like(t)


@dataclass
class Cosine(Schedule):
    """MDLM's cosine, which favours light masking."""

    def rate(self, t: np.ndarray) -> np.ndarray:
        return 1 - np.cos(np.pi / 2 * t)

    def slope(self, t: np.ndarray) -> np.ndarray:
        return np.pi / 2 * np.sin(np.pi / 2 * t)


@dataclass
class Polynomial(Schedule):
    power: Positive

    def rate(self, t: np.ndarray) -> np.ndarray:
        return t**self.power

    def slope(self, t: np.ndarray) -> np.ndarray:
        return self.power * t ** (self.power - 1)


@dataclass
class Geometric(Schedule):
    """m = 1 - exp(-noise), where the noise grows geometrically from `low` to `high`."""

    low: Positive
    high: Positive

    def __post_init__(self) -> None:
        _check_rising(self.low, self.high)

    def _noise(self, t: np.ndarray) -> np.ndarray:
        return self.low ** (1 - t) * self.high**t

    def rate(self, t: np.ndarray) -> np.ndarray:
        return -np.expm1(-self._noise(t))

    def slope(self, t: np.ndarray) -> np.ndarray:
        return self._noise(t) * np.exp(-self._noise(t)) * np.log(self.high / self.low)


@dataclass
class Clipped(Schedule):
    """Masks only at rates from `low` to `high` (BD3-LM, arXiv 2503.09573). The loss is not an NELBO."""

    low: Fraction
    high: Fraction

    def __post_init__(self) -> None:
        _check_rising(self.low, self.high)

    def rate(self, t: np.ndarray) -> np.ndarray:
        return self.low + (self.high - self.low) * t

    def slope(self, t: np.ndarray) -> np.ndarray:
        return np.full_like(t, self.high - self.low)


class Fixed(Schedule):
    """Masks at one rate, as BERT does. The loss is the cross-entropy at that rate, and not an NELBO.

    m jumps from 0 to `rate` at t = 0. The slope is that rise spread over all t, so the ELBO's weight is 1/rate.
    """

    def __init__(self, rate: Annotated[float, Field(gt=0, le=1)]) -> None:
        self.level = rate

    def rate(self, t: np.ndarray) -> np.ndarray:
        return np.where(t > 0, self.level, 0.0)

    def slope(self, t: np.ndarray) -> np.ndarray:
        return np.full_like(t, self.level)


def _check_rising(low: float, high: float) -> None:
    if low >= high:
        raise UserError(f"masking.low={low} must be below masking.high={high}. Change one of them.")
