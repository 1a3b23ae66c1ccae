"""Training and validation for TorchDiff's network, which reads the masking rate t and has layers for each band of it.

A forward pass stays in one band, the same on every rank, since all ranks must gather a sharded layer together.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from mdlm.batch import Batch
from mdlm.core import rng
from mdlm.diffusion.draw import Draw
from mdlm.diffusion.factorization import Factorization
from mdlm.diffusion.mask_count import Address, MaskCountSampler
from mdlm.diffusion.objectives import MaskedDiffusion, Objective
from mdlm.diffusion.schedules import Schedule
from mdlm.diffusion.tweaks import Tweaked
from mdlm.diffusion.weightings import Masking
from mdlm.errors import UserError
from mdlm.rows import Rows

_MARGIN = 1e-6  # inside a band's edges, so that rounding never sends one rank's sequence to another band


@dataclass(frozen=True)
class Bands:
    """Equal ranges of the masking rate. Band 0 is the noisiest."""

    count: int = 1
    trained: int | None = None  # None: each in turn

    def of(self, time: np.ndarray) -> np.ndarray:
        return np.floor((1 - time.astype(np.float64)) * self.count).clip(0, self.count - 1).astype(np.int64)

    def at(self, step: int) -> int:
        return step % self.count if self.trained is None else self.trained

    def rates(self, band: int) -> tuple[float, float]:
        low, high = 1 - (band + 1) / self.count, 1 - band / self.count
        return (low + _MARGIN if low > 0 else low), (high - _MARGIN if high < 1 else high)


class BandedObjective(Objective):
    """A step's loss is the mean over one band's rates, so the mean over the bands is the NELBO.

    The network takes one t for a sequence, so its blocks share it.
    """

    def __init__(self, objective: Objective, bands: Bands) -> None:
        if isinstance(objective, Tweaked):
            raise UserError("This model reads the noise level, which tweaks would falsify. Set tweaks=none.")
        if not isinstance(objective, MaskedDiffusion) or type(objective).noise is not MaskedDiffusion.noise:
            raise UserError(
                f"The model reads the noise level, and the objective {type(objective).__name__} does not tell it. "
                "Use objective=mdlm or objective=block, or another model."
            )
        if objective.complementary:
            raise UserError(
                "objective.complementary=true masks at rates outside a step's noise band. "
                "Drop it, or use a model that does not read the noise level."
            )
        self.objective = objective
        self.bands = bands
        self.factorization = objective.factorization

    def noise(self, rows: Rows, draw: Draw, mask_id: int) -> Batch:
        objective = self.objective
        low, high = self.bands.rates(self.bands.at(draw.step))
        schedule = _Rescaled(objective.schedule, low, high)
        t = np.repeat(objective.weighting.snap(objective.time_sampling.times(draw, 1)), rows.length, axis=1)
        rate = np.clip(schedule.rate(t), max(low, objective.min_rate), high)
        masked = rows.loss_mask & (draw.uniform("mask", rows.length) < rate)
        weights = objective.weighting.weights(Masking(schedule, t, rate, masked, rows.segments))
        return replace(self.factorization.batch(rows, masked, weights, mask_id), time=rate[:, 0])


@dataclass
class _Rescaled(Schedule):
    """A schedule that runs from `low` to `high` instead of from 0 to 1."""

    schedule: Schedule
    low: float
    high: float

    def rate(self, t: np.ndarray) -> np.ndarray:
        return self.low + (self.high - self.low) * self.schedule.rate(t)

    def slope(self, t: np.ndarray) -> np.ndarray:
        return (self.high - self.low) * self.schedule.slope(t)


class BandedMaskCountSampler(MaskCountSampler):
    """Stratifies the draws over t, and gives each band an equal run of them, rounding their number up.

    The NELBO weights a mask of k tokens at time t by t^(k-1) (1-t)^(n-k). So t is uniform and, given t, k is
    1 + Binomial(n - 1, t). That leaves k uniform.
    """

    def __init__(self, factorization: Factorization, draws: int, seed: int, bands: Bands) -> None:
        super().__init__(factorization, draws, seed)
        self.bands = bands
        self.draws = draws + -draws % bands.count

    def groups(self) -> list[range]:
        size = self.draws // self.bands.count
        return [range(first, first + size) for first in range(0, self.draws, size)]

    def counts(
        self, n: np.ndarray, addresses: Sequence[Address], uniform: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        counts = []
        times = []
        for sizes, (index, draw) in zip(n, addresses, strict=True):
            random = rng.generator(self.seed, "bound time", index, draw)
            low, high = self.bands.rates(draw * self.bands.count // self.draws)
            times.append(np.clip(1 - (draw + random.random()) / self.draws, low, high))
            counts.append(1 + random.binomial(np.maximum(sizes - 1, 0), times[-1]))
        return np.stack(counts), np.array(times)
