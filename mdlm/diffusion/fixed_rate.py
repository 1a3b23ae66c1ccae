"""Masking at one rate, as BERT does."""

from typing import Annotated

import numpy as np
from pydantic import Field

from mdlm.diffusion.schedules import Schedule


class Fixed(Schedule):
    """The loss is the cross-entropy of a masked token at that rate, and not a bound.

    m jumps from 0 to `rate` at t = 0. The slope is that rise spread over all t, so the ELBO's weight is 1/rate.
    """

    def __init__(self, rate: Annotated[float, Field(gt=0, le=1)]) -> None:
        self.level = rate

    def rate(self, t: np.ndarray) -> np.ndarray:
        return np.where(t > 0, self.level, 0.0)

    def slope(self, t: np.ndarray) -> np.ndarray:
        return np.full_like(t, self.level)
