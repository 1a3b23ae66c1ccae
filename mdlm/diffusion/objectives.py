"""Training objectives. The loss is the weighted cross-entropy divided by the tokens under the loss mask."""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Annotated

import numpy as np
import torch
from pydantic import Field

from mdlm.batch import Batch, Visibility
from mdlm.diffusion.draw import Draw, TimeSampling
from mdlm.diffusion.factorization import (
    Blocks,
    Factorization,
    ModelInputs,
    NextToken,
    WholeRow,
    at_segment_end,
    segment_starts,
)
from mdlm.diffusion.schedules import Schedule
from mdlm.diffusion.weightings import Masking, StepElbo, Weighting
from mdlm.errors import Count, UserError
from mdlm.rows import Rows


class Objective(ABC):
    factorization: Factorization

    @abstractmethod
    def noise(self, rows: Rows, draw: Draw, mask_id: int) -> Batch:
        """Mask clean sequences, and weight the loss of each masked token."""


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
        self.schedule = schedule
        self.time_sampling = time_sampling
        self.weighting = weighting
        self.complementary = complementary
        self.min_rate = min_rate
        self.factorization = WholeRow() if block_size is None else Blocks(block_size)

    def noise(self, rows: Rows, draw: Draw, mask_id: int) -> Batch:
        block = self.factorization.block_length(rows.length)
        if block == 1:  # one token has only one masking worth scoring, so the NELBO is exact
            return self.factorization.batch(rows, rows.loss_mask, np.ones(rows.tokens.shape), mask_id)
        t = self.weighting.snap(self.time_sampling.times(draw, -(-rows.length // block)))
        # Without a floor the weight 1/m has infinite variance. The same floored rate masks and weights,
        # which errs only by order min_rate squared.
        rate = np.clip(self.schedule.rate(t), self.min_rate, 1 - self.min_rate if self.complementary else 1)
        t, rate = (np.repeat(level, block, axis=1)[:, : rows.length] for level in (t, rate))
        masked = rows.loss_mask & (draw.uniform("mask", rows.length) < rate)
        if self.complementary:
            masked = np.vstack([masked, rows.loss_mask & ~masked])
            rows = Rows.join([rows, rows])
            t = np.vstack([t, t])
            rate = np.vstack([rate, 1 - rate])
        weights = self.weighting.weights(Masking(self.schedule, t, rate, masked, rows.segments))
        return self.factorization.batch(rows, masked, weights, mask_id)


class Annealed(MaskedDiffusion):
    """Masked diffusion for autoregressive weights, with an attention mask that opens up over the first steps.

    A token sees its own stretch of the sequence and all before it. Stretches are one token long at step 1, and grow
    geometrically until attention is bidirectional after `anneal_steps`. Validation and sampling never see them.
    DiffuLLaMA (arXiv 2410.17891) opens entries at random instead, which takes a dense mask for each sequence.
    """

    def __init__(
        self,
        schedule: Schedule,
        time_sampling: TimeSampling,
        weighting: Weighting,
        anneal_steps: Count,
        complementary: bool = False,
        min_rate: Annotated[float, Field(gt=0, lt=0.5)] = 1e-3,
    ) -> None:
        super().__init__(schedule, time_sampling, weighting, complementary=complementary, min_rate=min_rate)
        self.anneal_steps = anneal_steps

    def noise(self, rows: Rows, draw: Draw, mask_id: int) -> Batch:
        batch = super().noise(rows, draw, mask_id)
        step = draw.run_step or draw.step
        if step > self.anneal_steps:
            return batch
        stretch = round(rows.length ** ((step - 1) / self.anneal_steps))
        offsets = (stretch * draw.uniform("stretch", 1)).astype(int)  # so that no position is always an edge
        starts = segment_starts(rows)
        turn = np.cumsum(starts | ((np.arange(rows.length) + offsets) % stretch == 0), axis=1)
        until = at_segment_end(turn, starts)
        copies = len(batch.tokens) // len(rows)
        return replace(
            batch,
            visibility=Visibility(*(torch.tensor(each).int().tile(copies, 1) for each in (turn, until))),
            attended=ModelInputs(rows.tokens, turn=turn, until=until).attended(),
        )
