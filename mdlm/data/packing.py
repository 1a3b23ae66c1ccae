"""Puts items of given sizes into few rows, whole."""

import bisect
import operator

import numpy as np

from mdlm.core.rng import generator


class Packing:
    """`packing[row]` is the items of a row, each a number from `items`. No size is above `length`."""

    def __init__(self, items: np.ndarray, sizes: np.ndarray, length: int) -> None:
        falling = np.argsort(-sizes, kind="stable")
        rows, count = _dealt(sizes[falling], length)
        # The first rows have the longest items, and whoever takes a few rows wants ordinary ones.
        self._rows = generator(0, "packed rows").permutation(count)[rows]
        by_row = np.argsort(self._rows, kind="stable")
        self._items, self._rows = items[falling[by_row]], self._rows[by_row]
        self.length, self.filled, self._count = length, int(sizes.sum()), count

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, row: int) -> np.ndarray:
        return self._items[slice(*np.searchsorted(self._rows, [row, row + 1]))]

    def items_of(self, rows: np.ndarray) -> np.ndarray:
        return self._items[np.isin(self._rows, rows)]


def _dealt(falling: np.ndarray, length: int) -> tuple[np.ndarray, int]:
    """The row of each size, and the number of rows.

    Sizes are dealt like cards, one to each row that has room, round after round. That fills rows about as
    well as first-fit decreasing, gives each row long and short items alike, and takes one array operation a round.
    """
    # A size asks for up to 1/128 more room than it takes, which keeps the rounds few when the sizes are many.
    grain = 1 << np.maximum(np.frexp(falling)[1] - 8, 0)
    needs = np.minimum(-(-falling // grain) * grain, length)
    rows, free, done = np.empty(len(falling), np.int64), np.empty(0, np.int32), 0
    while done < len(falling):
        takers = np.flatnonzero(free >= int(needs[done]))[: len(falling) - done]
        if len(takers):
            dealt = slice(done, done + len(takers))
            rows[dealt], done = takers, dealt.stop
            free[takers] -= falling[dealt]
        else:  # as few new rows as could hold all that fits in no old one
            too_large = falling[done : bisect.bisect_left(needs, -free.max(initial=0), key=operator.neg)]
            free = np.append(free, np.full(-(-too_large.sum() // length), length, np.int32))
    return rows, len(free)
