"""What a source of rows is, and the order in which training draws them."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mdlm.core.rng import generator
from mdlm.data.permutation import epoch_order
from mdlm.rows import Rows


class Source(ABC):
    """Numbered rows. A new kind of data sets `tokens` and writes `count` and `ordered`."""

    tokens: int

    @abstractmethod
    def count(self, seq_len: int) -> int:
        """How many rows of this length cover the source once."""

    @abstractmethod
    def ordered(self, indices: np.ndarray, seq_len: int) -> Rows:
        """The rows with these numbers, each below `count`."""

    def shuffled(self, name: str, seed: int, lengths: Sequence[int]) -> "Shuffled":
        """The endless order of a run whose rows have these lengths."""
        return Shuffled(self, name, seed, self.count(max(lengths)))

    def check_fits(self, seq_len: int) -> None:  # noqa: B027
        """Raise a `UserError` if a run on this source alone cannot have rows of this length."""

    def remark(self, seq_len: int) -> str | None:
        """For the plan: how full rows of this length are, or what they leave out."""
        return None


class Shuffled:
    """A source's rows, epoch after epoch, each epoch in a new order.

    A cursor is a place in that order. Here it counts rows, of which an epoch has `size`.
    """

    start: Any = 0  # the first cursor

    def __init__(self, source: Source, name: str, seed: int, size: int) -> None:
        self.source, self.name, self.seed, self.size = source, name, seed, size

    def rows_per_epoch(self, seq_len: int) -> int:
        return self.size

    def advance(self, cursor: Any, rows: int, seq_len: int) -> Any:
        return cursor + rows

    def rows(self, cursor: Any, offsets: Sequence[int], seq_len: int) -> Rows:
        """The rows that come `offsets` rows after `cursor`."""
        return self.source.ordered(self.indices(cursor, offsets), seq_len)

    def indices(self, cursor: int, offsets: Sequence[int]) -> np.ndarray:
        places = (divmod(cursor + offset, self.size) for offset in offsets)
        return np.array(
            [epoch_order(self.size, self.seed, self.name, epoch)[index] for epoch, index in places]
        )


class Joined(Source):
    """Several sources, one after another."""

    def __init__(self, parts: Sequence[Source]) -> None:
        self.parts = parts
        self.tokens = sum(part.tokens for part in parts)

    def count(self, seq_len: int) -> int:
        return sum(part.count(seq_len) for part in self.parts)

    def ordered(self, indices: np.ndarray, seq_len: int) -> Rows:
        indices = np.asarray(indices)
        starts = np.cumsum([0] + [part.count(seq_len) for part in self.parts[:-1]])
        owners = np.searchsorted(starts, indices, side="right") - 1
        present = np.unique(owners) if len(indices) else [0]
        return interleaved(
            [
                self.parts[owner].ordered(indices[owners == owner] - starts[owner], seq_len)
                for owner in present
            ],
            owners,
        )


@dataclass
class RandomTokens(Source):
    """Uniform ids, for timing or planning a run without any data."""

    vocab_size: int
    tokens: int
    seed: int

    def count(self, seq_len: int) -> int:
        return max(1, self.tokens // seq_len)

    def ordered(self, indices: np.ndarray, seq_len: int) -> Rows:
        tokens = np.empty((len(indices), seq_len), np.int64)
        for row, index in zip(tokens, indices, strict=True):
            row[:] = generator(self.seed, "random tokens", index).integers(self.vocab_size, size=seq_len)
        return Rows(tokens, np.ones(tokens.shape, bool))

    def shuffled(self, name: str, seed: int, lengths: Sequence[int]) -> Shuffled:
        return _ByTokens(self, name, seed, self.count(max(lengths)))


class _ByTokens(Shuffled):
    """An epoch has more rows when they are shorter, as one of real text does."""

    def rows_per_epoch(self, seq_len: int) -> int:
        return self.source.count(seq_len)


def interleaved(parts: Sequence[Rows], owners: np.ndarray) -> Rows:
    """Row i is the next row of the part that belongs to `owners[i]`. Parts come in rising order of owner."""
    if len(parts) == 1:
        return parts[0]
    return Rows.join(parts)[np.argsort(np.argsort(owners, kind="stable"))]
