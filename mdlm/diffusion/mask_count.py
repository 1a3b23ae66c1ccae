"""The yardstick: an unbiased estimator of the negative ELBO that has no schedule and no floor.

In a block with n maskable tokens, draw k from 1..n, mask exactly k of them and weight each by n/k
(LLaDA, arXiv 2502.09992). A uniform model scores exactly ln V on every draw.

A network that reads t must be told the t that goes with k. The bound weights a mask of k tokens at time t by
t^(k-1) (1-t)^(n-k), so t is uniform and, given t, k is 1 + Binomial(n - 1, t). That leaves k uniform.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mdlm.batch import Bands, Batch
from mdlm.core import rng
from mdlm.diffusion.factorization import Factorization
from mdlm.rows import Rows


def mask_count_batch(
    factorization: Factorization,
    rows: Rows,
    addresses: Sequence[tuple[int, int]],
    draws: int,
    seed: int,
    mask_id: int,
    bands: Bands | None = None,
) -> Batch:
    """One draw for each row, addressed as (the row's index, which of its `draws`).

    The draws of a row are stratified over k. With `bands` they are stratified over t instead, and each band
    takes an equal run of them, in order. Different rows are independent.
    """
    block = factorization.block_length(rows.length)
    blocks = -(-rows.length // block)
    loss_mask = np.pad(rows.loss_mask, ((0, 0), (0, -rows.length % block))).reshape(len(rows), blocks, block)
    uniform = np.stack([rng.generator(seed, "bound", *at).random((blocks, block + 1)) for at in addresses])
    n, time = loss_mask.sum(axis=-1, keepdims=True), None
    if bands:
        time, k = _times_and_counts(n, addresses, draws, seed, bands)
    else:
        k = _counts(n, addresses, draws, seed, uniform[..., :1])
    order = np.where(loss_mask, uniform[..., 1:], np.inf).argsort(axis=-1).argsort(axis=-1)
    masked = loss_mask & (order < k)
    weights = np.broadcast_to(n / k, masked.shape)
    masked, weights = (array.reshape(len(rows), -1)[:, : rows.length] for array in (masked, weights))
    return replace(factorization.batch(rows, masked, weights, mask_id), time=time)


def _counts(
    n: np.ndarray, addresses: Sequence[tuple[int, int]], draws: int, seed: int, uniform: np.ndarray
) -> np.ndarray:
    # Each block starts at a stratum of its own, so that one draw is not light or heavy all along the row.
    first = np.stack(
        [rng.generator(seed, "bound strata", row).integers(draws, size=n.shape[1]) for row, _ in addresses]
    )
    stratum = (first + np.array([draw for _, draw in addresses])[:, None]) % draws
    return 1 + np.floor(n * (stratum[..., None] + uniform) / draws)


def _times_and_counts(
    n: np.ndarray, addresses: Sequence[tuple[int, int]], draws: int, seed: int, bands: Bands
) -> tuple[np.ndarray, np.ndarray]:
    times, counts = [], []
    for sizes, (row, draw) in zip(n, addresses, strict=True):
        random = rng.generator(seed, "bound time", row, draw)
        times.append(np.clip(1 - (draw + random.random()) / draws, *bands.rates(draw * bands.count // draws)))
        counts.append(1 + random.binomial(np.maximum(sizes - 1, 0), times[-1]))
    return np.array(times), np.stack(counts)
