"""Training objectives. The loss is the weighted cross-entropy divided by the batch's maskable tokens."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np
from pydantic import Field

from mdlm.batch import Bands, Batch
from mdlm.diffusion.draw import Draw, TimeSampling
from mdlm.diffusion.factorization import Blocks, Factorization, NextToken, WholeRow
from mdlm.diffusion.schedules import Schedule
from mdlm.diffusion.weightings import Masking, StepElbo, Weighting
from mdlm.errors import Count, UserError
from mdlm.rows import Rows


class Objective(ABC):
    factorization: Factorization

    @abstractmethod
    def noise(self, rows: Rows, draw: Draw, mask_id: int) -> Batch: ...

    def in_bands(self, bands: Bands) -> "Objective":
        """This objective for a network that reads t: its batches have a `time`, in the step's band."""
        raise UserError(
            f"The model reads the noise level, and the objective {type(self).__name__} does not tell it. "
            "Use objective=mdlm or objective=block, or another model."
        )


class Autoregressive(Objective):
    factorization = NextToken()

    def noise(self, rows: Rows, draw: Draw, mask_id: int) -> Batch:
        return self.factorization.batch(rows, rows.loss_mask, np.ones(rows.tokens.shape), mask_id)


class MaskedDiffusion(Objective):
    def __init__(
        self,
        schedule: Schedule,
        time_sampling: TimeSampling,
        weighting: Weighting,
        block_size: Count | None = None,
        complementary: bool = False,
        min_rate: Annotated[float, Field(gt=0, lt=0.5)] = 1e-3,
    ) -> None:
        if complementary and isinstance(weighting, StepElbo):
            raise UserError(
                "objective.complementary=true masks at rates that weighting=t_step does not visit, "
                "so the loss would not be that bound. Drop one of the two."
            )
        self.schedule, self.time_sampling, self.weighting = schedule, time_sampling, weighting
        self.complementary, self.min_rate = complementary, min_rate
        self.factorization = WholeRow() if block_size is None else Blocks(block_size)

    def noise(self, rows: Rows, draw: Draw, mask_id: int) -> Batch:
        block = self.factorization.block_length(rows.length)
        if block == 1:  # one token has only one masking worth scoring, so the bound is exact
            return self.factorization.batch(rows, rows.loss_mask, np.ones(rows.tokens.shape), mask_id)
        t = self.weighting.snap(self.time_sampling.times(draw, -(-rows.length // block)))
        # Without a floor the weight 1/m has infinite variance. The same floored rate masks and weights,
        # which errs only by order min_rate squared.
        rate = np.clip(self.schedule.rate(t), self.min_rate, 1 - self.min_rate if self.complementary else 1)
        t, rate = (np.repeat(level, block, axis=1)[:, : rows.length] for level in (t, rate))
        masked = rows.loss_mask & (draw.uniform("mask", rows.length) < rate)
        if self.complementary:
            rows, masked = Rows.join([rows, rows]), np.vstack([masked, rows.loss_mask & ~masked])
            t, rate = np.vstack([t, t]), np.vstack([rate, 1 - rate])
        weights = self.weighting.weights(Masking(self.schedule, t, rate, masked, rows.segments))
        return self.factorization.batch(rows, masked, weights, mask_id)

    def in_bands(self, bands: Bands) -> Objective:
        if type(self).noise is not MaskedDiffusion.noise:
            return super().in_bands(bands)
        if self.complementary:
            raise UserError(
                "objective.complementary=true masks at rates outside a step's noise band. "
                "Drop it, or use a model that does not read the noise level."
            )
        return _InBands(self, bands)


class _InBands(Objective):
    """A step's loss is the mean over one band's rates, so the bands' mean is the bound.

    The network takes one t for a row, so the blocks of a row share it.
    """

    def __init__(self, whole: MaskedDiffusion, bands: Bands) -> None:
        self.whole, self.bands, self.factorization = whole, bands, whole.factorization

    def noise(self, rows: Rows, draw: Draw, mask_id: int) -> Batch:
        whole, (low, high) = self.whole, self.bands.rates(self.bands.at(draw.step))
        schedule = _Squeezed(whole.schedule, low, high)
        t = np.repeat(whole.weighting.snap(whole.time_sampling.times(draw, 1)), rows.length, axis=1)
        rate = np.clip(schedule.rate(t), max(low, whole.min_rate), high)
        masked = rows.loss_mask & (draw.uniform("mask", rows.length) < rate)
        weights = whole.weighting.weights(Masking(schedule, t, rate, masked, rows.segments))
        return replace(self.factorization.batch(rows, masked, weights, mask_id), time=rate[:, 0])


@dataclass
class _Squeezed(Schedule):
    """A schedule's shape, from `low` to `high` instead of from 0 to 1."""

    shape: Schedule
    low: float
    high: float

    def rate(self, t: np.ndarray) -> np.ndarray:
        return self.low + (self.high - self.low) * self.shape.rate(t)

    def slope(self, t: np.ndarray) -> np.ndarray:
        return (self.high - self.low) * self.shape.slope(t)
