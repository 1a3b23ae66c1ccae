"""How a model splits up p(sequence): the part of an objective that sampling and evaluation need to know.

A factorization lays masked sequences out for the network. Training and validation share it, and differ only in
which positions they mask and how they weight them. It is stored with the model.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
import torch

from mdlm.batch import Batch, Visibility, padding_for
from mdlm.errors import Count
from mdlm.rows import Rows


@dataclass(frozen=True)
class ModelInputs:
    """The network's input. The prediction for token i of a sequence is read at position i."""

    tokens: np.ndarray
    positions: np.ndarray | None = None
    turn: np.ndarray | None = None  # see `Visibility`
    until: np.ndarray | None = None

    def attended(self) -> float:
        """Return the mean number of keys that a query sees."""
        if self.turn is None or self.until is None:
            return self.tokens.shape[1]
        pairs = sum(
            (np.searchsorted(queries, until, side="right") - np.searchsorted(queries, turn)).sum()
            for queries, turn, until in zip(np.sort(self.turn), self.turn, self.until, strict=True)
        )
        return float(pairs / self.tokens.size)


class Factorization(ABC):
    @abstractmethod
    def block_length(self, length: int) -> int:
        """Return how many neighbouring tokens are denoised together, and so share a masking rate."""

    @abstractmethod
    def layout(self, rows: Rows, masked: np.ndarray, mask_id: int) -> ModelInputs: ...

    def batch(
        self,
        rows: Rows,
        masked: np.ndarray,
        weights: np.ndarray,
        mask_id: int,
        unscored: np.ndarray | None = None,
    ) -> Batch:
        """The tokens in `masked` are masked and scored, and any in `unscored` are only masked."""
        inputs = self.layout(rows, masked if unscored is None else masked | unscored, mask_id)
        row, column = np.nonzero(masked)
        padding = padding_for(len(row), masked.size)
        eos_padding = np.zeros_like(masked) if rows.eos_padding is None else rows.eos_padding & rows.loss_mask

        def padded(values: np.ndarray) -> torch.Tensor:
            return torch.from_numpy(np.pad(values, (0, padding)))

        visibility = None
        if inputs.turn is not None and inputs.until is not None:
            visibility = Visibility(torch.tensor(inputs.turn).int(), torch.tensor(inputs.until).int())
        return Batch(
            tokens=torch.from_numpy(inputs.tokens),
            positions=None if inputs.positions is None else torch.from_numpy(inputs.positions),
            visibility=visibility,
            scored=padded(row * inputs.tokens.shape[1] + column),
            targets=padded(rows.tokens[masked]),
            weights=padded(weights[masked].astype(np.float32)),
            attended=inputs.attended(),
            is_eos_padding=padded(eos_padding[masked]),
            counts=torch.tensor(
                [np.count_nonzero(rows.loss_mask), np.count_nonzero(eos_padding)], dtype=torch.float32
            ),
            masked=masked,
            loss_mask=rows.loss_mask,
            sources=rows.sources,
        )


@dataclass(frozen=True)
class WholeRow(Factorization):
    """Masked diffusion over the whole sequence (MDLM, arXiv 2406.07524)."""

    def block_length(self, length: int) -> int:
        return length

    def layout(self, rows: Rows, masked: np.ndarray, mask_id: int) -> ModelInputs:
        return ModelInputs(np.where(masked, mask_id, rows.tokens), turn=rows.segments, until=rows.segments)


@dataclass(frozen=True)
class Blocks(Factorization):
    """Each block is denoised given the clean blocks before it (BD3-LM, arXiv 2503.09573).

    The input is [noisy ; clean], so that one forward pass scores every block. Noisy block b has turn 2b and is seen
    only by itself; clean block b has turn 2b + 1 and is seen from then to the end of its segment.
    """

    block_size: Count

    def block_length(self, length: int) -> int:
        return min(self.block_size, length)

    def layout(self, rows: Rows, masked: np.ndarray, mask_id: int) -> ModelInputs:
        positions = np.arange(rows.length)
        starts = segment_starts(rows)
        noisy = 2 * np.cumsum(starts | (positions % self.block_size == 0), axis=1)
        return ModelInputs(
            tokens=np.hstack([np.where(masked, mask_id, rows.tokens), rows.tokens]),
            positions=np.tile(positions, (1, 2)),
            turn=np.hstack([noisy, noisy + 1]),
            until=np.hstack([noisy, at_segment_end(noisy + 1, starts)]),
        )


@dataclass(frozen=True)
class NextToken(Factorization):
    """The autoregressive chain rule.

    The input is shifted right behind the mask id, so the first token is scored too and the loss compares with an NELBO.
    """

    def block_length(self, length: int) -> int:
        return 1

    def layout(self, rows: Rows, masked: np.ndarray, mask_id: int) -> ModelInputs:
        starts = segment_starts(rows)
        turn = np.broadcast_to(np.arange(rows.length), starts.shape)
        tokens = np.where(starts, mask_id, np.roll(rows.tokens, 1, axis=1))
        return ModelInputs(tokens, turn=turn, until=at_segment_end(turn, starts))


def segment_starts(rows: Rows) -> np.ndarray:
    starts = np.zeros(rows.tokens.shape, bool)
    starts[:, 0] = True
    if rows.segments is not None:
        starts[:, 1:] = rows.segments[:, 1:] != rows.segments[:, :-1]
    return starts


def at_segment_end(rising: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Return for each position the value of `rising` at the last position of its segment."""
    at_ends = np.where(np.roll(starts, -1, axis=1), rising, rising.max())
    return np.minimum.accumulate(at_ends[:, ::-1], axis=1)[:, ::-1].copy()
