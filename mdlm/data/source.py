"""What a source of sequences is, and the order in which training draws them."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mdlm.core.rng import generator
from mdlm.rows import Rows

_WORD = 2**64 - 1


class Source(ABC):
    """Numbered sequences. A new kind of data sets `tokens` and writes `count` and `ordered`."""

    tokens: int
    is_chat = False  # whether its prompts go through the chat template

    @abstractmethod
    def count(self, seq_len: int) -> int:
        """Return how many sequences of this length cover the source once."""

    @abstractmethod
    def ordered(self, indices: np.ndarray, seq_len: int) -> Rows:
        """Return the sequences with these numbers, each below `count`."""

    def shuffled(self, name: str, seed: int, lengths: Sequence[int]) -> "Shuffled":
        """Return the endless order of a run whose sequences have these lengths."""
        return Shuffled(self, name, seed, self.count(max(lengths)))

    def check_fits(self, seq_len: int) -> None:  # noqa: B027
        """Raise a `UserError` if a run on this source alone cannot have sequences of this length."""

    def remark(self, seq_len: int) -> str | None:
        """Say, for the plan, how full sequences of this length are or what they leave out."""
        return None


@dataclass(eq=False)
class Shuffled:
    """A source's sequences, epoch after epoch, each epoch in a new order.

    A cursor is a place in that order. Here it counts sequences, of which an epoch has `size`.
    """

    source: Any
    name: str
    seed: int
    size: int
    start: Any = field(default=0, init=False)  # the first cursor

    def sequences_per_epoch(self, seq_len: int) -> int:
        return self.size

    def advance(self, cursor: Any, sequences: int, seq_len: int) -> Any:
        return cursor + sequences

    def rows(self, cursor: Any, offsets: Sequence[int], seq_len: int) -> Rows:
        """Return the sequences that come `offsets` sequences after `cursor`."""
        return self.source.ordered(self.indices(cursor, offsets), seq_len)

    def indices(self, cursor: int, offsets: Sequence[int]) -> np.ndarray:
        places = (divmod(cursor + offset, self.size) for offset in offsets)
        return np.array([permuted(index, self.size, self.seed, self.name, epoch) for epoch, index in places])

    def uniform(self, purpose: str, cursor: int, offsets: Sequence[int]) -> np.ndarray:
        """Return a random number for each sequence, which is another in each epoch."""
        return np.array([generator(self.seed, purpose, cursor + offset).random() for offset in offsets])


def permuted(index: int, size: int, seed: int, source: str, epoch: int) -> int:
    """Return the place of `index` in an epoch's shuffle of range(size), which is computed and never stored.

    It is a Feistel network, applied until the result falls in range (Black and Rogaway, 2002).
    """
    half = max(2, ((size - 1).bit_length() + 1) // 2)
    while True:
        left, right = divmod(index, 1 << half)
        for key in _round_keys(seed, source, epoch):
            mixed = (right + key) * 0xBF58476D1CE4E5B9 & _WORD  # SplitMix64's multipliers
            mixed = (mixed ^ mixed >> 27) * 0x94D049BB133111EB & _WORD
            left, right = right, left ^ mixed >> (64 - half)
        index = left << half | right
        if index < size:
            return index


@functools.lru_cache(maxsize=1024)
def _round_keys(seed: int, source: str, epoch: int) -> list[int]:
    return generator(seed, f"order of {source}", epoch).integers(2**63, size=6).tolist()


class Joined(Source):
    """Several sources, one after another."""

    def __init__(self, parts: Sequence[Source]) -> None:
        self.parts = parts
        self.tokens = sum(part.tokens for part in parts)

    def count(self, seq_len: int) -> int:
        return sum(part.count(seq_len) for part in self.parts)

    def ordered(self, indices: np.ndarray, seq_len: int) -> Rows:
        if not len(indices := np.asarray(indices)):
            return Rows(np.empty((0, seq_len), np.int64), np.empty((0, seq_len), bool))
        starts = np.cumsum([0] + [part.count(seq_len) for part in self.parts[:-1]])
        owners = np.searchsorted(starts, indices, side="right") - 1
        parts = [self.parts[n].ordered(indices[owners == n] - starts[n], seq_len) for n in np.unique(owners)]
        return interleaved(parts, owners)


def interleaved(parts: Sequence[Rows], owners: np.ndarray) -> Rows:
    """Merge batches, so that sequence i is the next of `owners[i]`. They come in rising order of owner."""
    return parts[0] if len(parts) == 1 else Rows.join(parts)[np.argsort(np.argsort(owners, kind="stable"))]
