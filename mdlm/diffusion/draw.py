"""The random numbers and diffusion times of a micro-batch. They depend on the step and the sequence alone."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field

import numpy as np
import torch

from mdlm.core import rng
from mdlm.errors import Positive


@dataclass(frozen=True)
class Draw:
    seed: int
    step: int
    picks: range  # the micro-batch's indices in the global batch
    batch_size: int
    run_step: int | None = field(default=None, kw_only=True)  # where the run stands, if not at `step`

    def uniform(self, purpose: str, count: int) -> np.ndarray:
        """Return (batch, count) numbers in [0, 1). A sequence gets the same ones in any micro-batch."""
        return np.stack(
            [rng.generator(self.seed, purpose, self.step, row).random(count) for row in self.picks]
        )


class TimeSampling(ABC):
    @abstractmethod
    def times(self, draw: Draw, blocks: int) -> np.ndarray:
        """Return (batch, blocks) times in (0, 1]. If each is uniform, the loss is the NELBO."""


class Independent(TimeSampling):
    def times(self, draw: Draw, blocks: int) -> np.ndarray:
        return 1 - draw.uniform("time", blocks)


class Stratified(TimeSampling):
    """Each block of the global batch takes its own stratum of (0, 1].

    Strata are dealt out with a golden-ratio stride, so that any run of sequences (a rank's, a micro-batch,
    one source) gets light and heavy masking alike.
    """

    def times(self, draw: Draw, blocks: int) -> np.ndarray:
        strata = draw.batch_size * blocks
        stride = round(0.618 * strata)
        while math.gcd(stride, strata) != 1:
            stride += 1
        offset = rng.generator(draw.seed, "strata", draw.step).integers(strata)
        index = np.array(draw.picks)[:, None] * blocks + np.arange(blocks)
        return ((stride * index + offset) % strata + 1 - draw.uniform("time", blocks)) / strata


@dataclass(frozen=True)
class Bell(Stratified):
    """Times whose log-odds are normal. The weights do not undo that, so the loss is no NELBO.

    A nearly clean sequence has few tokens to learn from, and a nearly masked one teaches only their frequencies.
    Bell-shaped times are proposed in arXiv 2605.13026; this form of them is our own.
    """

    width: Positive

    def times(self, draw: Draw, blocks: int) -> np.ndarray:
        uniform = torch.from_numpy(super().times(draw, blocks))
        return torch.sigmoid(self.width * torch.special.ndtri(uniform)).numpy()
