"""Masked diffusion for weights that have only ever looked back: attention opens up over the first steps."""

import dataclasses
from typing import Annotated

import numpy as np
import torch
from pydantic import Field

from mdlm.batch import Batch, Visibility
from mdlm.diffusion.draw import Draw, TimeSampling
from mdlm.diffusion.factorization import ModelInputs, at_segment_end, segment_starts
from mdlm.diffusion.objectives import MaskedDiffusion
from mdlm.diffusion.schedules import Schedule
from mdlm.diffusion.weightings import Weighting
from mdlm.errors import Count
from mdlm.rows import Rows


class Annealed(MaskedDiffusion):
    """A token sees its own stretch of the row and all before it. Stretches are one token long at step 1, and
    grow geometrically until, after `anneal_steps`, all see all.

    DiffuLLaMA (arXiv 2410.17891) opens entries of the mask at random, which takes a dense mask for each row.
    The factorization is the whole row's throughout, so validation and sampling never see the stretches.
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
        batch, step = super().noise(rows, draw, mask_id), draw.run_step or draw.step
        if step > self.anneal_steps:
            return batch
        stretch = round(rows.length ** ((step - 1) / self.anneal_steps))
        offsets = (stretch * draw.uniform("stretch", 1)).astype(int)  # so that no position is always an edge
        starts = segment_starts(rows)
        turn = np.cumsum(starts | ((np.arange(rows.length) + offsets) % stretch == 0), axis=1)
        until = at_segment_end(turn, starts)
        copies = len(batch.tokens) // len(rows)
        return dataclasses.replace(
            batch,
            visibility=Visibility(*(torch.tensor(each).int().tile(copies, 1) for each in (turn, until))),
            attended=ModelInputs(rows.tokens, turn=turn, until=until).attended(),
        )
