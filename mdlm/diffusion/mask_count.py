"""The yardstick: an unbiased estimator of the negative ELBO that has no schedule and no floor.

In a block with n maskable tokens, draw k from 1..n, mask exactly k of them and weight each by n/k
(LLaDA, arXiv 2502.09992). A uniform model scores exactly ln V on every draw.
"""

from collections.abc import Sequence

import numpy as np

from mdlm import rng
from mdlm.batch import Batch
from mdlm.diffusion.factorization import Factorization
from mdlm.rows import Rows


def mask_count_batch(
    factorization: Factorization,
    rows: Rows,
    addresses: Sequence[tuple[int, int]],
    draws: int,
    seed: int,
    mask_id: int,
) -> Batch:
    """One draw for each row, addressed as (the row's index, which of its `draws`).

    The draws of a row are stratified over k. Different rows are independent.
    """
    block = factorization.block_length(rows.length)
    blocks = -(-rows.length // block)
    maskable = np.pad(rows.maskable, ((0, 0), (0, -rows.length % block))).reshape(len(rows), blocks, block)
    uniform = np.stack([rng.generator(seed, "bound", *at).random((blocks, block + 1)) for at in addresses])
    # Each block starts at a stratum of its own, so that one draw is not light or heavy all along the row.
    first = np.stack(
        [rng.generator(seed, "bound strata", row).integers(draws, size=blocks) for row, _ in addresses]
    )
    stratum = (first + np.array([draw for _, draw in addresses])[:, None]) % draws
    n = maskable.sum(axis=-1, keepdims=True)
    k = 1 + np.floor(n * (stratum[..., None] + uniform[..., :1]) / draws)
    order = np.where(maskable, uniform[..., 1:], np.inf).argsort(axis=-1).argsort(axis=-1)
    masked = maskable & (order < k)
    weights = np.broadcast_to(n / k, masked.shape)
    masked, weights = (array.reshape(len(rows), -1)[:, : rows.length] for array in (masked, weights))
    return factorization.batch(rows, masked, weights, mask_id)
