"""A run's validation NELBO, on the same sequences and masks whatever the training settings, seed and layout."""

import dataclasses

import numpy as np

from mdlm.data import Source
from mdlm.diffusion import by_rate
from mdlm.errors import UserError
from mdlm.evals.bound import BY_RATE, Bound, BoundEstimator
from mdlm.parallel.world import DistContext


class Validation:
    def __init__(
        self,
        estimator: BoundEstimator,
        source: Source,
        seq_len: int,
        tokens: int,
        batch_size: int,
        world: DistContext,
    ) -> None:
        """Take sequences evenly spread over `source`, up to `tokens` in all."""
        self.estimator = estimator
        self.batch_size = batch_size
        self.world = world
        available = source.count(seq_len)
        count = min(available, max(1, tokens // seq_len))
        # Every rank runs the same number of forward passes, so the last ones are padded with unscored sequences.
        per_rank = -(-count // world.dims.readers)
        slots = np.arange(world.reader * per_rank, (world.reader + 1) * per_rank)
        self.indices = np.minimum(slots, count - 1) * available // max(count, 1)
        rows = source.ordered(self.indices, seq_len)
        self.rows = dataclasses.replace(rows, loss_mask=rows.loss_mask & (slots < count)[:, None])
        if not any(world.gather(bool(self.rows.loss_mask.any()))):
            raise UserError(
                f"The validation data has nothing to score in sequences of trainer.seq_len={seq_len}. "
                "Raise trainer.seq_len, or name other data with data.val_path."
            )

    def __call__(self) -> dict[str, float]:
        tally = self.estimator.tally(self.rows, self.indices, self.batch_size)
        tally = np.concatenate(self.world.gather_readers(tally))
        bound = Bound.of(tally, self.estimator.draws)
        metrics = {
            "val/nelbo": bound.nelbo,
            "val/nelbo_stderr": bound.stderr,
            "val/bits_per_byte": bound.bits_per_byte,
        }
        if bound.nelbo_with_tail is not None:
            metrics |= {"val/nelbo_with_tail": bound.nelbo_with_tail, "val/nelbo_without_tail": bound.nelbo}
        metrics |= by_rate.means("val", tally[:, BY_RATE])
        return {name: value for name, value in metrics.items() if value is not None}
