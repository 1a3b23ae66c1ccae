"""Masking schedules. All that run from 0 to 1 estimate the same bound, and differ only in variance."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from mdlm.errors import Fraction, Positive, UserError


class Schedule(ABC):
    @abstractmethod
    def rate(self, t: np.ndarray) -> np.ndarray:
        """m(t): the probability that a token is masked, rising over t in [0, 1]."""

    @abstractmethod
    def slope(self, t: np.ndarray) -> np.ndarray:
        """m'(t)."""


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
    """Only rates from `low` to `high` (BD3-LM, arXiv 2503.09573). Its training loss is not a bound."""

    low: Fraction
    high: Fraction

    def __post_init__(self) -> None:
        _check_rising(self.low, self.high)

    def rate(self, t: np.ndarray) -> np.ndarray:
        return self.low + (self.high - self.low) * t

    def slope(self, t: np.ndarray) -> np.ndarray:
        return np.full_like(t, self.high - self.low)


def _check_rising(low: float, high: float) -> None:
    if low >= high:
        raise UserError(f"masking.low={low} must be below masking.high={high}. Change one of them.")
