"""Noised rows as tensors: what an objective hands to the model and the loss."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

_MARGIN = 1e-6  # inside a band's edges, so that rounding never sends one rank's row to another band
_BUCKETS = 32


def padding_for(scored: int, positions: int) -> int:
    """Entries to add to a list of scored positions, so that it has one of a few sizes and is never empty."""
    bucket = -(-positions // _BUCKETS)
    return -scored % bucket if scored else bucket


@dataclass(frozen=True)
class Visibility:
    """Who may attend to whom: a query sees a key when `turn[key] <= turn[query] <= until[key]`.

    Two numbers a token express causal, block, per-document and padded attention, and their combinations.
    """

    turn: Tensor  # (rows, length)
    until: Tensor  # (rows, length)

    def sees(self, row: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (self.turn[row, key] <= self.turn[row, query]) & (
            self.turn[row, query] <= self.until[row, key]
        )

    def dense(self, queries: slice = slice(None)) -> Tensor:
        """The rule as booleans, (rows, 1, queries, keys)."""
        query = self.turn[:, None, queries, None]
        return (self.turn[:, None, None, :] <= query) & (query <= self.until[:, None, None, :])


@dataclass(frozen=True)
class Bands:
    """Equal ranges of the masking rate t, each with layers of its own. Band 0 is the noisiest.

    In training and validation a forward pass stays in one band, the same on every rank, since sharded layers
    must be gathered by all ranks together.
    """

    count: int = 1
    trained: int | None = None  # None: each in turn

    def of(self, time: np.ndarray) -> np.ndarray:
        return np.floor((1 - time.astype(np.float64)) * self.count).clip(0, self.count - 1).astype(np.int64)

    def at(self, step: int) -> int:
        return step % self.count if self.trained is None else self.trained

    def rates(self, band: int) -> tuple[float, float]:
        low, high = 1 - (band + 1) / self.count, 1 - band / self.count
        return low + _MARGIN * (low > 0), high - _MARGIN * (high < 1)


@dataclass(frozen=True)
class Batch:
    """The loss is the sum of `weights` × the cross-entropy of `targets` at the flat positions `scored`."""

    tokens: Tensor  # (rows, length)
    positions: Tensor | None  # (1, length); None counts from 0
    visibility: Visibility | None  # None: all see all
    scored: Tensor  # (n,), padded to one of a few sizes with entries of weight 0
    targets: Tensor  # (n,)
    weights: Tensor  # (n,)
    is_eos_padding: Tensor  # (n,) bool: the target is an end token that only pads an answer
    counts: Tensor  # (2,): maskable tokens, which the loss is divided by, and those of them in a tail
    attended: float  # keys that a query sees, on average
    # These stay on the host, to tell which rows and masking rates a loss came from.
    masked: np.ndarray  # (rows, length of the clean rows) bool; `scored` lists its true entries in order
    loss_mask: np.ndarray  # likewise
    sources: np.ndarray | None  # (rows,)
    time: np.ndarray | None = None  # (rows,) masking rates, for a network that reads t; they choose its band

    @property
    def conditioning(self) -> dict[str, np.ndarray]:
        """Keyword arguments that only some networks take."""
        return {} if self.time is None else {"time": self.time}

    def to(self, device: torch.device) -> "Batch":
        return self.map(lambda tensor: tensor.to(device, non_blocking=True))

    def map(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        changes: Any = {name: change(held) for name, held in vars(self).items() if isinstance(held, Tensor)}
        sees = self.visibility and Visibility(change(self.visibility.turn), change(self.visibility.until))
        return dataclasses.replace(self, **changes, visibility=sees)
