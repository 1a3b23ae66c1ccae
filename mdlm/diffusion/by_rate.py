"""The plain cross-entropy of masked tokens, by how much of their block was masked.

Neither the schedule nor the weighting enters it, so it compares across runs that differ in them.
"""

import numpy as np

from mdlm.batch import Batch
from mdlm.diffusion.factorization import Factorization

BUCKETS = ("00-20", "20-40", "40-60", "60-80", "80-100")  # percent; each holds its upper edge
COLUMNS = 2 * len(BUCKETS)


def tally(batch: Batch, token_losses: np.ndarray, factorization: Factorization) -> np.ndarray:
    """Return each sequence's nats in each bucket and then its tokens, (batch, COLUMNS), from weighted losses."""
    rows, length = batch.masked.shape
    block = factorization.block_length(length)
    sums = np.zeros((rows, 2, len(BUCKETS)))
    if block > 1:  # a token on its own has no rate
        masked, loss_mask = (
            np.add.reduceat(flags, range(0, length, block), axis=1, dtype=np.int64)
            for flags in (batch.masked, batch.loss_mask)
        )
        buckets = (len(BUCKETS) * masked - 1) // np.maximum(loss_mask, 1)
        weights = batch.weights.numpy()
        counted = np.flatnonzero(weights)
        row, column = np.divmod(batch.scored.numpy()[counted], batch.tokens.shape[1])
        bucket = buckets[row, column // block]
        np.add.at(sums[:, 0], (row, bucket), token_losses[counted] / weights[counted])
        np.add.at(sums[:, 1], (row, bucket), 1)
    return sums.reshape(rows, COLUMNS)


def means(split: str, tallies: np.ndarray) -> dict[str, float]:
    """Return a metric for each bucket that holds a token."""
    nats, tokens = tallies.sum(axis=0).reshape(2, -1).tolist()
    return {
        f"{split}/loss_by_rate/{name}": nats[i] / tokens[i] for i, name in enumerate(BUCKETS) if tokens[i]
    }
