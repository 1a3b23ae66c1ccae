"""Changes to how any objective noises its training sequences. Validation never passes through them."""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch

from mdlm.batch import Batch
from mdlm.core import rng
from mdlm.diffusion.draw import Draw
from mdlm.diffusion.objectives import Objective
from mdlm.errors import Fraction, Natural, Seed, UserError
from mdlm.rows import Rows


class Tweak:
    stage = 0  # lower stages come first, in whatever order the tweaks were listed

    def before(self, rows: Rows, draw: Draw, objective: Objective) -> tuple[Rows, Draw]:
        return rows, draw

    def after(self, rows: Rows, batch: Batch) -> Batch:
        return batch


class Tweaked(Objective):
    def __init__(self, objective: Objective, tweaks: Iterable[Tweak]) -> None:
        self.objective = objective
        self.factorization = objective.factorization
        self.tweaks = sorted(tweaks, key=lambda tweak: tweak.stage)

    def noise(self, rows: Rows, draw: Draw, mask_id: int) -> Batch:
        for tweak in self.tweaks:
            rows, draw = tweak.before(rows, draw, self.objective)
        batch = self.objective.noise(rows, draw, mask_id)
        for tweak in self.tweaks:
            batch = tweak.after(rows, batch)
        return batch


@dataclass
class RepeatNoise(Tweak):
    """Every step draws the same numbers, while the data moves on."""

    seed: Seed
    stage = -1

    def before(self, rows: Rows, draw: Draw, objective: Objective) -> tuple[Rows, Draw]:
        return rows, dataclasses.replace(draw, seed=self.seed, step=1, run_step=draw.step)


@dataclass
class Truncate(Tweak):
    """Now and then, all sequences of a step end at one uniform length (LLaDA, arXiv 2502.09992).

    The rest becomes padding, so that the step keeps its shape and is not compiled again.
    """

    probability: Fraction

    def before(self, rows: Rows, draw: Draw, objective: Objective) -> tuple[Rows, Draw]:
        random = rng.generator(draw.seed, "truncation", draw.step)
        if random.random() >= self.probability:
            return rows, draw
        cut = np.arange(rows.length) >= max(2, int(random.integers(1, rows.length + 1)))
        segments = np.zeros_like(rows.tokens) if rows.segments is None else rows.segments
        segments = np.where(cut, segments[:, -1:] + 1, segments)
        return dataclasses.replace(rows, loss_mask=rows.loss_mask & ~cut, segments=segments), draw


class MaskFirst(Tweak):
    """At the rate p, the first floor(p n) of a block's n trained tokens are masked, and no others."""

    stage = 1

    def before(self, rows: Rows, draw: Draw, objective: Objective) -> tuple[Rows, Draw]:
        block = objective.factorization.block_length(rows.length)
        if block == 1:
            raise UserError(
                "tweaks=mask_first needs an objective that masks. Drop it, or use objective=mdlm."
            )
        blocks = np.split(rows.loss_mask, range(block, rows.length, block), axis=1)
        fractions = np.hstack([each.cumsum(1) / each.sum(1, keepdims=True).clip(min=1) for each in blocks])
        # Just below, since a token is masked when its number is less than the rate.
        return rows, _SetMasks(**vars(draw) | {"numbers": np.nextafter(fractions, 0)})


@dataclass(frozen=True)
class _SetMasks(Draw):
    numbers: np.ndarray

    def uniform(self, purpose: str, count: int) -> np.ndarray:
        return self.numbers if purpose == "mask" else super().uniform(purpose, count)


@dataclass
class SkipEnd(Tweak):
    """End-of-text tokens are masked like any other, but count neither in the loss nor in its divisor."""

    end_id: Natural | None = None

    def after(self, rows: Rows, batch: Batch) -> Batch:
        if (end_id := rows.end_id if self.end_id is None else self.end_id) is None:
            raise UserError(
                "tweaks=skip_end needs the end-of-text id, and no tokenizer gives one. Set tweaks.skip_end.end_id."
            )
        copies = (len(batch.masked) // len(rows), 1)  # complementary masks double the batch
        counted = np.tile(rows.tokens != end_id, copies)
        kept = torch.from_numpy(np.flatnonzero(counted[batch.masked]))
        loss_mask = batch.loss_mask & counted
        eos_padding = 0
        if rows.eos_padding is not None:
            eos_padding = (np.tile(rows.eos_padding, copies) & loss_mask).sum()

        def without_ends(listed: torch.Tensor) -> torch.Tensor:
            return torch.cat([listed[kept], listed.new_zeros(len(listed) - len(kept))])

        return dataclasses.replace(
            batch,
            scored=without_ends(batch.scored),
            targets=without_ends(batch.targets),
            weights=without_ends(batch.weights),
            is_eos_padding=without_ends(batch.is_eos_padding),
            counts=batch.counts.new_tensor([np.count_nonzero(loss_mask), eos_padding]),
            masked=batch.masked & counted,
            loss_mask=loss_mask,
        )
