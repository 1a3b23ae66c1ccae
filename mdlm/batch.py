"""Noised sequences as tensors: what an objective hands to the model and the loss."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

_BUCKETS = 32


def padding_for(scored: int, positions: int) -> int:
    """Return how many entries bring a list of scored positions to one of a few sizes, none of which is 0."""
    bucket = -(-positions // _BUCKETS)
    return -scored % bucket if scored else bucket


@dataclass(frozen=True)
class Visibility:
    """An attention mask in which a query sees a key when `turn[key] <= turn[query] <= until[key]`.

    Two numbers a token express causal, block, per-document and padded attention, and their combinations.
    """

    turn: Tensor  # (batch, length)
    until: Tensor  # (batch, length)

    def sees(self, row: Tensor, query: Tensor, key: Tensor) -> Tensor:
        query_turn = self.turn[row, query]
        return (self.turn[row, key] <= query_turn) & (query_turn <= self.until[row, key])

    def dense(self, queries: slice = slice(None)) -> Tensor:
        """Return the mask as booleans, (batch, 1, queries, keys)."""
        query = self.turn[:, None, queries, None]
        return (self.turn[:, None, None, :] <= query) & (query <= self.until[:, None, None, :])


@dataclass(frozen=True)
class Batch:
    """The loss is the sum of `weights` × the cross-entropy of `targets` at the flat positions `scored`."""

    tokens: Tensor  # (batch, length)
    positions: Tensor | None  # (1, length); None counts from 0
    visibility: Visibility | None  # None: full attention
    scored: Tensor  # (n,), padded to one of a few sizes with entries of weight 0
    targets: Tensor  # (n,)
    weights: Tensor  # (n,)
    is_eos_padding: Tensor  # (n,) bool: the target is EOS padding after an answer
    counts: Tensor  # (2,): tokens under the loss mask, which divide the loss, and the EOS padding among them
    attended: float  # keys that a query sees, on average
    # These stay on the host, to tell which sequences and masking rates a loss came from.
    masked: np.ndarray  # (batch, clean length) bool; `scored` lists its true entries in order
    loss_mask: np.ndarray  # likewise
    sources: np.ndarray | None  # (batch,)
    time: np.ndarray | None = None  # (batch,) masking rates, for a network that reads them

    @property
    def conditioning(self) -> dict[str, np.ndarray]:
        """The keyword arguments of `forward` that only some networks take."""
        return {} if self.time is None else {"time": self.time}

    def to(self, device: torch.device) -> "Batch":
        return self.map(lambda tensor: tensor.to(device, non_blocking=True))

    def map(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        changes: Any = {key: change(value) for key, value in vars(self).items() if isinstance(value, Tensor)}
        sees = self.visibility and Visibility(change(self.visibility.turn), change(self.visibility.until))
        return dataclasses.replace(self, **changes, visibility=sees)
