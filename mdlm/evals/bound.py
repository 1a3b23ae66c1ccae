"""The NELBO of sequences under the mask-count estimator, with its standard error."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch

from mdlm.batch import Batch
from mdlm.diffusion import Factorization, by_rate
from mdlm.models import Denoiser
from mdlm.rows import Rows

# Columns of what `BoundEstimator.tally` returns for each sequence. The first four leave EOS padding out.
NATS, NATS_SQUARED, TOKENS, BYTES, PADDING_NATS, PADDING_TOKENS = range(6)
BY_RATE = slice(6, 6 + by_rate.COLUMNS)


class Scoring(Protocol):
    """A `Scorer`, or a rank's `ParallelModel` of one."""

    model: Denoiser

    def token_losses(self, batch: Batch) -> torch.Tensor: ...


@dataclass(frozen=True)
class Bound:
    nelbo: float  # nats a token; of chat, a token of the answers, without their EOS padding
    stderr: float | None  # None when one sequence was scored once
    bits_per_byte: float | None  # None without a tokenizer
    tokens: int
    nelbo_with_tail: float | None  # with the EOS padding; None if there is none

    @staticmethod
    def of(tally: np.ndarray, draws: int) -> "Bound":
        tally = tally[tally[:, TOKENS] > 0]
        nats, squared, tokens, size, padding_nats, padding = tally[:, : BY_RATE.start].sum(axis=0).tolist()
        nelbo = nats / tokens
        variance = None
        if len(tally) > 1:  # sequences are independent, so their spread holds the noise of data and masks
            residuals = tally[:, NATS] - nelbo * tally[:, TOKENS]
            variance = float((residuals**2).sum()) * len(tally) / (len(tally) - 1)
        elif draws > 1:  # errs high, since it takes the stratified draws for independent ones
            variance = max(squared - nats**2, 0) / (draws - 1)
        return Bound(
            nelbo=nelbo,
            stderr=None if variance is None else math.sqrt(variance) / tokens,
            bits_per_byte=nats / size / math.log(2) if size else None,
            tokens=round(tokens),
            nelbo_with_tail=(nats + padding_nats) / (tokens + padding) if padding else None,
        )


class BoundEstimator:
    """Scores each sequence several times. Its masks depend only on the seed and on its index."""

    def __init__(
        self,
        scorer: Scoring,
        factorization: Factorization,
        draws: int,
        seed: int = 0,
        byte_lengths: np.ndarray | None = None,
    ) -> None:
        self.scorer = scorer
        self.factorization = factorization
        self.byte_lengths = byte_lengths
        self.sampler = scorer.model.mask_count_sampler(factorization, draws, seed)
        self.draws = self.sampler.draws  # the network or the factorization may need another number

    @torch.no_grad()
    def tally(self, rows: Rows, indices: np.ndarray, batch_size: int) -> np.ndarray:
        """Return each sequence's sums, averaged over its draws. A forward pass takes at most `batch_size`."""
        tally = np.zeros((len(rows), BY_RATE.stop))
        for which, batch in self._batches(rows, indices, batch_size):
            token_losses = self.scorer.token_losses(batch).cpu().double().numpy()
            row = batch.scored.numpy() // batch.tokens.shape[1]
            nats = np.bincount(row, token_losses * ~batch.is_eos_padding.numpy(), len(which))
            padding_nats = np.bincount(row, token_losses * batch.is_eos_padding.numpy(), len(which))
            np.add.at(tally[:, NATS], which, nats / self.draws)
            np.add.at(tally[:, NATS_SQUARED], which, nats**2 / self.draws)
            np.add.at(tally[:, PADDING_NATS], which, padding_nats / self.draws)
            buckets = by_rate.tally(batch, token_losses, self.factorization)
            np.add.at(tally[:, BY_RATE], which, buckets / self.draws)
        tally[:, TOKENS] = rows.loss_mask.sum(axis=1)
        if rows.eos_padding is not None:
            tally[:, PADDING_TOKENS] = (rows.eos_padding & rows.loss_mask).sum(axis=1)
            tally[:, TOKENS] -= tally[:, PADDING_TOKENS]
        if self.byte_lengths is not None:
            sizes = np.pad(self.byte_lengths, (0, 1)).take(rows.tokens, mode="clip")  # spare ids hold no text
            tally[:, BYTES] = (sizes * rows.loss_mask).sum(axis=1)
        return tally

    def _batches(
        self, rows: Rows, indices: np.ndarray, batch_size: int
    ) -> Iterator[tuple[np.ndarray, Batch]]:
        """Yield every draw of every sequence in batches, each with the places of its sequences in `rows`."""
        for group in self.sampler.groups():
            total = len(rows) * len(group)
            for start in range(0, total, batch_size):
                which, draws = np.divmod(np.arange(start, min(start + batch_size, total)), len(group))
                addresses = list(zip(indices[which].tolist(), (group.start + draws).tolist(), strict=True))
                yield which, self.sampler.batch(rows[which], addresses, self.scorer.model.vocabulary.mask_id)
