"""The masks of validation: an unbiased estimator of the NELBO that has no schedule and no floor.

In a block with n tokens under the loss mask, draw k from 1..n, mask exactly k of them and weight each by n/k
(LLaDA, arXiv 2502.09992). A uniform model scores exactly ln V on every draw.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mdlm.batch import Batch
from mdlm.core import rng
from mdlm.diffusion.factorization import Factorization
from mdlm.rows import Rows

Address = tuple[int, int]  # a sequence's index in its data, and the number of one of its draws


class MaskCountSampler:
    """The draws of a sequence are stratified over k. Different sequences are independent."""

    def __init__(self, factorization: Factorization, draws: int, seed: int) -> None:
        self.factorization = factorization
        self.draws = 1 if factorization.block_length(2) == 1 else draws  # blocks of one token leave no choice
        self.seed = seed

    def groups(self) -> list[range]:
        """Partition the draws. Only those of one group may share a forward pass."""
        return [range(self.draws)]

    def batch(self, rows: Rows, addresses: Sequence[Address], mask_id: int) -> Batch:
        """Mask each sequence once, with the draw at its address."""
        block = self.factorization.block_length(rows.length)
        loss_mask = np.pad(rows.loss_mask, ((0, 0), (0, -rows.length % block))).reshape(len(rows), -1, block)
        shape = (loss_mask.shape[1], 1 + block)  # for each block, a number for k and one for each token
        uniform = np.stack([rng.generator(self.seed, "bound", *at).random(shape) for at in addresses])
        n = loss_mask.sum(axis=-1, keepdims=True)
        k, time = self.counts(n, addresses, uniform[..., :1])
        order = np.where(loss_mask, uniform[..., 1:], np.inf).argsort(axis=-1).argsort(axis=-1)
        masked = loss_mask & (order < k)
        weights = np.broadcast_to(n / k, masked.shape)
        masked, weights = (array.reshape(len(rows), -1)[:, : rows.length] for array in (masked, weights))
        return replace(self.factorization.batch(rows, masked, weights, mask_id), time=time)

    def counts(
        self, n: np.ndarray, addresses: Sequence[Address], uniform: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """Return k for each block, (batch, blocks, 1), and the batch's `time` if the network reads one."""
        strata = []
        for index, draw in addresses:
            # Each block starts at its own stratum, so that one draw is not light or heavy all along the sequence.
            first = rng.generator(self.seed, "bound strata", index).integers(self.draws, size=n.shape[1])
            strata.append((first + draw) % self.draws)
        return 1 + np.floor(n * (np.stack(strata)[..., None] + uniform) / self.draws), None
