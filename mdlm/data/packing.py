"""Packs whole examples into few sequences, and draws those in a new order each epoch."""

import bisect
import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mdlm.core.rng import generator
from mdlm.data.source import Shuffled
from mdlm.rows import Rows


class Packing:
    """`packing[n]` is the `items` of sequence n. No size is above `length`."""

    def __init__(self, items: np.ndarray, sizes: np.ndarray, length: int) -> None:
        self.length = length
        self.filled = int(sizes.sum())
        falling = np.argsort(-sizes, kind="stable")
        owners, self._count = _deal(sizes[falling], length)
        # The first sequences have the longest items, and whoever takes a few sequences wants ordinary ones.
        owners = generator(0, "packed rows").permutation(self._count)[owners]
        by_owner = np.argsort(owners, kind="stable")
        self._items = items[falling[by_owner]]
        self._owners = owners[by_owner]

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, sequence: int) -> np.ndarray:
        return self._items[slice(*np.searchsorted(self._owners, [sequence, sequence + 1]))]

    def items_of(self, sequences: np.ndarray) -> np.ndarray:
        return self._items[np.isin(self._owners, sequences)]


def _deal(falling: np.ndarray, length: int) -> tuple[np.ndarray, int]:
    """Return the sequence of each size, and the number of sequences.

    Sizes are dealt like cards, one to each sequence that has room, round after round. That packs about as well as
    first-fit decreasing, gives each sequence long and short items alike, and takes one array operation a round.
    """
    # A size asks for up to 1/128 more room than it takes, which keeps the rounds few when the sizes are many.
    grain = 1 << np.maximum(np.frexp(falling)[1] - 8, 0)
    needs = np.minimum(-(-falling // grain) * grain, length)
    owners = np.empty(len(falling), np.int64)
    free = np.empty(0, np.int32)
    done = 0
    while done < len(falling):
        takers = np.flatnonzero(free >= int(needs[done]))[: len(falling) - done]
        owners[done : done + len(takers)] = takers
        free[takers] -= falling[done : done + len(takers)]
        done += len(takers)
        if not len(takers):  # add as few sequences as could hold all that fits in no old one
            too_large = falling[done : bisect.bisect_left(needs, -free.max(initial=0), key=operator.neg)]
            free = np.append(free, np.full(-(-too_large.sum() // length), length, np.int32))
    return owners, len(free)


class _Cursor(NamedTuple):
    epoch: int
    packing: Packing  # of all the examples but `earlier`
    taken: int = 0  # of its sequences
    earlier: tuple[np.ndarray, ...] = ()  # examples that this epoch gave at other sequence lengths


class ShuffledPacks(Shuffled):
    """When the sequence length changes, the rest of the epoch is packed anew, so each example still comes once."""

    def __init__(self, source: Any, name: str, seed: int, shortest: int) -> None:
        super().__init__(source, name, seed, source.count(shortest))
        self.start = _Cursor(0, source.packing(shortest))
        self._repacked: dict[tuple[int, Packing, int, int], _Cursor] = {}

    def sequences_per_epoch(self, seq_len: int) -> int:
        return self.source.count(seq_len)

    def advance(self, cursor: _Cursor, sequences: int, seq_len: int) -> _Cursor:
        cursor = self._at_length(cursor, seq_len)
        if (beyond := cursor.taken + sequences - len(cursor.packing)) < 0:
            return cursor._replace(taken=cursor.taken + sequences)
        later, taken = divmod(beyond, self.source.count(seq_len))
        return _Cursor(cursor.epoch + 1 + later, self.source.packing(seq_len), taken)

    def rows(self, cursor: _Cursor, offsets: Sequence[int], seq_len: int) -> Rows:
        cursors = (self.advance(cursor, offset, seq_len) for offset in offsets)
        return self.source.laid_out([at.packing[self._order(at)[at.taken]] for at in cursors], seq_len)

    def _at_length(self, cursor: _Cursor, seq_len: int) -> _Cursor:
        if cursor.packing.length == seq_len:
            return cursor
        if (key := (cursor.epoch, cursor.packing, cursor.taken, seq_len)) not in self._repacked:
            earlier = cursor.earlier
            if cursor.taken:
                earlier += (cursor.packing.items_of(self._order(cursor)[: cursor.taken]),)
            self._repacked[key] = _Cursor(cursor.epoch, self.source.packing(seq_len, earlier), 0, earlier)
        return self._repacked[key]

    def _order(self, cursor: _Cursor) -> np.ndarray:
        return _permutation(len(cursor.packing), self.seed, self.name, cursor.epoch)


@functools.lru_cache(maxsize=16)
def _permutation(size: int, seed: int, source: str, epoch: int) -> np.ndarray:
    """Return a stored shuffle, since a change of length reads all that has been drawn."""
    return generator(seed, f"order of {source}", epoch).permutation(size)
