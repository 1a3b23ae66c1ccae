"""Pretraining data: one long sequence of tokens, cut into rows."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from mdlm.core.rng import generator
from mdlm.data.overlap import WINDOW, HeldOutText
from mdlm.data.permutation import epoch_order
from mdlm.data.source import Shuffled, Source
from mdlm.data.tape import ConcatenatedShards
from mdlm.errors import UserError
from mdlm.rows import Rows


@dataclass(eq=False)
class TokenSource(Source):
    """The `tokens` tokens of `tape` from `start` on."""

    tape: ConcatenatedShards
    tokens: int
    start: int = 0
    isolate_documents: bool = False
    # Either marks documents in shards without an index.
    closing_id: int | None = None
    opening_id: int | None = None
    held_out: HeldOutText | None = None  # what repeats it is not scored

    def split(self, fraction: float) -> tuple["TokenSource", "TokenSource"]:
        """All but the last `fraction`, and that."""
        kept = max(1, int(self.tokens * (1 - fraction)))
        return replace(self, tokens=kept), replace(self, start=self.start + kept, tokens=self.tokens - kept)

    def count(self, seq_len: int) -> int:
        return -(-self.tokens // seq_len)

    def ordered(self, indices: np.ndarray, seq_len: int) -> Rows:
        starts = np.asarray(indices, np.int64) * seq_len
        if np.any((starts < 0) | (starts >= self.tokens)):
            raise IndexError(f"there are {self.count(seq_len)} rows")
        rows = self.read(starts.tolist(), seq_len)
        padding = starts[:, None] + np.arange(seq_len) >= self.tokens
        if not padding.any():
            return rows
        segments = np.zeros_like(rows.tokens) if rows.segments is None else rows.segments
        segments = np.where(padding, segments[:, -1:] + 1, segments)
        return Rows(np.where(padding, 0, rows.tokens), rows.loss_mask & ~padding, segments)

    def shuffled(self, name: str, seed: int, lengths: Sequence[int]) -> Shuffled:
        return _ShuffledChunks(self, name, seed, chunk=math.lcm(*lengths))

    def check_fits(self, seq_len: int) -> None:
        if self.tokens < seq_len:
            raise UserError(
                f"The data has {self.tokens:,} tokens to train on, fewer than one row of {seq_len:,}. "
                "Give more data, or lower trainer.seq_len."
            )

    def ids(self, start: int, stop: int) -> np.ndarray:
        return self.tape.ids(self.start + start, self.start + min(stop, self.tokens))

    def repeats(self, start: int, stop: int) -> np.ndarray:
        """Return which tokens in [start, stop) repeat validation text, judged with their neighbours."""
        assert self.held_out
        first = max(0, start - WINDOW)
        return self.held_out.find(self.ids(first, stop + WINDOW))[start - first : stop - first]

    def read(self, starts: Sequence[int], seq_len: int) -> Rows:
        """A row from each start, with the source bent into a ring."""
        tokens = np.empty((len(starts), seq_len), np.int64)
        loss_mask = np.empty(tokens.shape, bool)
        opens = np.zeros(tokens.shape, bool) if self.isolate_documents else None
        for row, position in enumerate(starts):
            done = 0
            while done < seq_len:
                part = row, slice(done, min(seq_len, done + self.tokens - position))
                self.tape.read(
                    self.start + position,
                    tokens[part],
                    loss_mask[part],
                    None if opens is None else opens[part],
                )
                if self.held_out:
                    loss_mask[part] &= ~self.repeats(position, position + part[1].stop - done)
                if opens is not None:
                    opens[row, done] = True
                done, position = part[1].stop, 0
        self.tape.spare_mask_tokens(tokens, loss_mask)
        if opens is None:
            return Rows(tokens, loss_mask)
        if self.closing_id is not None:
            opens[:, 1:] |= tokens[:, :-1] == self.closing_id
        if self.opening_id is not None:
            opens |= tokens == self.opening_id
        return Rows(tokens, loss_mask, opens.cumsum(axis=1) - 1)


class _ShuffledChunks(Shuffled):
    """Each epoch turns the ring by a new amount, cuts it into chunks and permutes them.

    Every row length divides the chunk, so the order is the same at every length. The cursor counts tokens.
    What remains after the last whole chunk comes last. A row that reaches past the end of the epoch, or back
    before a change of length, keeps those tokens as context that is not scored.
    """

    source: TokenSource

    def __init__(self, source: TokenSource, name: str, seed: int, chunk: int) -> None:
        super().__init__(source, name, seed, source.tokens)
        self.chunk = chunk

    def rows_per_epoch(self, seq_len: int) -> int:
        return self.source.count(seq_len)

    def advance(self, cursor: int, rows: int, seq_len: int) -> int:
        epoch, place = self._row_start(cursor, rows, seq_len)
        return max(cursor, epoch * self.size + place)

    def rows(self, cursor: int, offsets: Sequence[int], seq_len: int) -> Rows:
        places = [self._row_start(cursor, offset, seq_len) for offset in offsets]
        rows = self.source.read([self._position(epoch, place) for epoch, place in places], seq_len)
        for loss_mask, (epoch, place) in zip(rows.loss_mask, places, strict=True):
            if (seen := cursor - epoch * self.size - place) > 0:
                loss_mask[:seen] = False
            if (left := self.size - place) < seq_len:
                loss_mask[left:] = False
        return rows

    def _row_start(self, cursor: int, offset: int, seq_len: int) -> tuple[int, int]:
        epoch, place = divmod(cursor, self.size)
        later, row = divmod(place // seq_len + offset, self.rows_per_epoch(seq_len))
        return epoch + later, row * seq_len

    def _position(self, epoch: int, place: int) -> int:
        chunk, within = divmod(place, self.chunk)
        if chunk < (chunks := self.size // self.chunk):
            chunk = epoch_order(chunks, self.seed, self.name, epoch)[chunk]
        return (_rotation(self.size, self.seed, self.name, epoch) + chunk * self.chunk + within) % self.size


@functools.lru_cache(maxsize=1024)
def _rotation(size: int, seed: int, source: str, epoch: int) -> int:
    return int(generator(seed, f"rotation of {source}", epoch).integers(size))
