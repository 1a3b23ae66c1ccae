"""Noised rows as tensors: what an objective hands to the model and the loss."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor


@dataclass(frozen=True)
class Visibility:
    """Who may attend to whom: a query sees a key when `turn[key] <= turn[query] <= until[key]`.

    Two numbers a token express causal, block, per-document and padded attention, and their combinations.
    """

    turn: Tensor  # (rows, length)
    until: Tensor  # (rows, length)

    def dense(self, queries: slice = slice(None)) -> Tensor:
        """The rule as booleans, (rows, 1, queries, keys)."""
        query = self.turn[:, None, queries, None]
        return (self.turn[:, None, None, :] <= query) & (query <= self.until[:, None, None, :])


@dataclass(frozen=True)
class Batch:
    """The loss is the sum of `weights` × the cross-entropy of `targets` at the flat positions `scored`."""

    tokens: Tensor  # (rows, length)
    positions: Tensor | None  # (1, length); None counts from 0
    visibility: Visibility | None  # None: all see all
    scored: Tensor  # (n,), padded to one of a few sizes with entries of weight 0
    targets: Tensor  # (n,)
    weights: Tensor  # (n,)
    in_tail: Tensor  # (n,) bool: the target is an end token that only pads an answer
    counts: Tensor  # (2,): maskable tokens, which the loss is divided by, and those of them in a tail
    attended: float  # keys that a query sees, on average
    # These stay on the host, to tell which rows and masking rates a loss came from.
    masked: np.ndarray  # (rows, length of the clean rows) bool; `scored` lists its true entries in order
    maskable: np.ndarray  # likewise
    sources: np.ndarray | None  # (rows,)

    def map(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        changes: Any = {name: change(held) for name, held in vars(self).items() if isinstance(held, Tensor)}
        sees = self.visibility and Visibility(change(self.visibility.turn), change(self.visibility.until))
        return dataclasses.replace(self, **changes, visibility=sees)
