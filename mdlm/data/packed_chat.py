"""Instruction data with several whole conversations a row."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mdlm.core.rng import generator
from mdlm.data.chat_source import ChatSource
from mdlm.data.packing import Packing
from mdlm.data.source import Shuffled
from mdlm.rows import Rows


class PackedChat(ChatSource):
    """Which conversations share a row depends on their lengths and the row's, and not on the seed."""

    def count(self, seq_len: int) -> int:
        return len(self.packing(seq_len))

    def ordered(self, indices: np.ndarray, seq_len: int) -> Rows:
        return self.laid_out([self.packing(seq_len)[index] for index in indices], seq_len)

    def shuffled(self, name: str, seed: int, lengths: Sequence[int]) -> Shuffled:
        self._check_answered(name, min(lengths))
        return _ShuffledPacks(self, name, seed, min(lengths))

    def remark(self, seq_len: int) -> str | None:
        packing = self.packing(seq_len)
        full = packing.filled / max(1, len(packing) * seq_len)
        packed = np.sum(self._first_answers < seq_len)
        fill = (
            f"{packed:,} answers with their prompts and tails fill {full:.1%} of {len(packing):,} sequences"
        )
        return "; ".join(filter(None, (fill, super().remark(seq_len))))

    def packing(self, seq_len: int, without: tuple[np.ndarray, ...] = ()) -> Packing:
        """Of the records that reach their answer, less those in `without`. One that is too long is cut."""
        if not without and seq_len in self._packings:
            return self._packings[seq_len]
        wanted = self._first_answers < seq_len
        for records in without:
            wanted[records] = False
        sizes = np.minimum(self._answer_ends[wanted] + self._tails[wanted], seq_len)
        packing = Packing(np.flatnonzero(wanted), sizes, seq_len)
        return packing if without else self._packings.setdefault(seq_len, packing)

    @functools.cached_property
    def _packings(self) -> dict[int, Packing]:
        return {}


class _Place(NamedTuple):
    epoch: int
    packing: Packing  # of all the records but `earlier`
    taken: int = 0  # of its rows
    earlier: tuple[np.ndarray, ...] = ()  # records that this epoch gave at other row lengths


class _ShuffledPacks(Shuffled):
    """When the row length changes, what is left of the epoch is packed anew, so each record still comes once."""

    source: PackedChat

    def __init__(self, source: PackedChat, name: str, seed: int, shortest: int) -> None:
        super().__init__(source, name, seed, source.count(shortest))
        self.start = _Place(0, source.packing(shortest))
        self._repacked: dict[tuple[int, Packing, int, int], _Place] = {}

    def rows_per_epoch(self, seq_len: int) -> int:
        return self.source.count(seq_len)

    def advance(self, cursor: _Place, rows: int, seq_len: int) -> _Place:
        place = self._at_length(cursor, seq_len)
        if (beyond := place.taken + rows - len(place.packing)) < 0:
            return place._replace(taken=place.taken + rows)
        later, taken = divmod(beyond, self.source.count(seq_len))
        return _Place(place.epoch + 1 + later, self.source.packing(seq_len), taken)

    def rows(self, cursor: _Place, offsets: Sequence[int], seq_len: int) -> Rows:
        places = (self.advance(cursor, offset, seq_len) for offset in offsets)
        return self.source.laid_out([at.packing[self._order(at)[at.taken]] for at in places], seq_len)

    def _at_length(self, place: _Place, seq_len: int) -> _Place:
        if place.packing.length == seq_len:
            return place
        if (key := (place.epoch, place.packing, place.taken, seq_len)) not in self._repacked:
            earlier = place.earlier
            if place.taken:
                earlier += (place.packing.items_of(self._order(place)[: place.taken]),)
            self._repacked[key] = _Place(place.epoch, self.source.packing(seq_len, earlier), 0, earlier)
        return self._repacked[key]

    def _order(self, place: _Place) -> np.ndarray:
        return _permutation(len(place.packing), self.seed, self.name, place.epoch)


@functools.lru_cache(maxsize=16)
def _permutation(size: int, seed: int, source: str, epoch: int) -> np.ndarray:
    """Stored, unlike `epoch_order`, since a change of length reads all that has been drawn."""
    return generator(seed, f"order of {source}", epoch).permutation(size)
