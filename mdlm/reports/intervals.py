"""A mean over seeds, and how sure it is."""

import math
import statistics
from collections.abc import Iterable
from dataclasses import dataclass

from scipy.special import stdtrit


@dataclass(frozen=True)
class Estimate:
    mean: float
    margin: float | None  # half the width of the 95% interval; one value gives none
    count: int


def estimate(values: Iterable[float]) -> Estimate | None:
    """Student's t interval. None for no values."""
    sample = list(values)
    count = len(sample)
    if count < 2:
        return Estimate(sample[0], None, 1) if sample else None
    stderr = statistics.stdev(sample) / math.sqrt(count)
    return Estimate(statistics.fmean(sample), float(stdtrit(count - 1, 0.975)) * stderr, count)
