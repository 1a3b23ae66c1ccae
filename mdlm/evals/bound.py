"""The negative ELBO of rows under the mask-count estimator, with its standard error."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch

from mdlm.batch import Batch
from mdlm.diffusion import Factorization, by_rate
from mdlm.diffusion.mask_count import mask_count_batch
from mdlm.models import Denoiser
from mdlm.rows import Rows

# Columns of what `BoundEstimator.tally` returns for each row. The first four leave EOS padding out.
NATS, NATS_SQUARED, TOKENS, BYTES, TAIL_NATS, TAIL_TOKENS = range(6)
BY_RATE = slice(6, 6 + by_rate.COLUMNS)


class Scoring(Protocol):
    """A `Scorer`, or a rank's `ParallelModel` of one."""

    model: Denoiser

    def token_losses(self, batch: Batch) -> torch.Tensor: ...


@dataclass(frozen=True)
class Bound:
    nelbo: float  # nats a token; of chat, a token of the answers, without their EOS padding
    stderr: float | None  # None when one row was scored once
    bits_per_byte: float | None  # None without a tokenizer
    tokens: int
    nelbo_with_tail: float | None  # None unless answers are padded with end tokens

    @staticmethod
    def of(tally: np.ndarray, draws: int) -> "Bound":
        tally = tally[tally[:, TOKENS] > 0]
        nats, squared, tokens, size, tail_nats, tail_tokens = tally[:, : BY_RATE.start].sum(axis=0).tolist()
        nelbo = nats / tokens
        if len(tally) > 1:  # rows are independent, so their spread holds both the data's and the masks' noise
            residuals = tally[:, NATS] - nelbo * tally[:, TOKENS]
            variance = float((residuals**2).sum()) * len(tally) / (len(tally) - 1)
        else:  # errs high, since it takes the stratified draws for independent ones
            variance = max(squared - nats**2, 0) / (draws - 1) if draws > 1 else None  # type: ignore[assignment]
        return Bound(
            nelbo=nelbo,
            stderr=None if variance is None else math.sqrt(variance) / tokens,
            bits_per_byte=nats / size / math.log(2) if size else None,
            tokens=round(tokens),
            nelbo_with_tail=(nats + tail_nats) / (tokens + tail_tokens) if tail_tokens else None,
        )


class BoundEstimator:
    """Scores each row `draws` times. A row's masks depend only on the seed and on its index.

    For a network with noise bands, `draws` is rounded up to a multiple of their number.
    """

    def __init__(
        self,
        scorer: Scoring,
        factorization: Factorization,
        draws: int,
        seed: int = 0,
        byte_lengths: np.ndarray | None = None,
    ) -> None:
        self.scorer, self.factorization, self.seed, self.byte_lengths = (
            scorer,
            factorization,
            seed,
            byte_lengths,
        )
        self.draws = 1 if factorization.block_length(2) == 1 else draws  # blocks of one token leave no choice
        if bands := scorer.model.bands:
            self.draws = draws + -draws % bands.count

    @torch.no_grad()
    def tally(self, rows: Rows, indices: np.ndarray, batch_size: int) -> np.ndarray:
        """(rows, columns) sums, averaged over the draws. A forward pass takes at most `batch_size` rows."""
        tally = np.zeros((len(rows), BY_RATE.stop))
        for which, batch in self._batches(rows, indices, batch_size):
            token_losses = self.scorer.token_losses(batch).cpu().double().numpy()
            row = batch.scored.numpy() // batch.tokens.shape[1]
            nats = np.bincount(row, token_losses * ~batch.is_eos_padding.numpy(), len(which))
            tail_nats = np.bincount(row, token_losses * batch.is_eos_padding.numpy(), len(which))
            for column, values in ((NATS, nats), (NATS_SQUARED, nats**2), (TAIL_NATS, tail_nats)):
                np.add.at(tally[:, column], which, values / self.draws)
            np.add.at(
                tally[:, BY_RATE], which, by_rate.tally(batch, token_losses, self.factorization) / self.draws
            )
        tally[:, TOKENS] = rows.loss_mask.sum(axis=1)
        if rows.eos_padding is not None:
            tally[:, TAIL_TOKENS] = (rows.eos_padding & rows.loss_mask).sum(axis=1)
            tally[:, TOKENS] -= tally[:, TAIL_TOKENS]
        if self.byte_lengths is not None:
            sizes = np.pad(self.byte_lengths, (0, 1)).take(rows.tokens, mode="clip")  # spare ids hold no text
            tally[:, BYTES] = (sizes * rows.loss_mask).sum(axis=1)
        return tally

    def _batches(
        self, rows: Rows, indices: np.ndarray, batch_size: int
    ) -> Iterator[tuple[np.ndarray, Batch]]:
        mask_id, bands = self.scorer.model.vocabulary.mask_id, self.scorer.model.bands
        each = self.draws // (bands.count if bands else 1)  # a pass stays in one band
        total = len(rows) * each
        for first, start in itertools.product(range(0, self.draws, each), range(0, total, batch_size)):
            which, draw = np.divmod(np.arange(start, min(start + batch_size, total)), each)
            at = list(zip(indices[which].tolist(), (first + draw).tolist(), strict=True))
            yield (
                which,
                mask_count_batch(self.factorization, rows[which], at, self.draws, self.seed, mask_id, bands),
            )
