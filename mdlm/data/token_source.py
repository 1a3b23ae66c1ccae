"""Pretraining data: one long run of tokens, cut into sequences of one length or at its documents."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from mdlm.core.rng import generator
from mdlm.data.shard import ConcatenatedShards, Shard
from mdlm.data.source import Shuffled, Source, permuted
from mdlm.errors import UserError
from mdlm.rows import Rows

_SCANNED = 2**22  # tokens at a time, in the search for documents


@dataclass(eq=False)
class TokenSource(Source):
    """The `tokens` tokens of `shards` from `start` on."""

    shards: ConcatenatedShards
    tokens: int
    start: int = 0
    isolate_documents: bool = False
    # Either marks documents in shards without an index.
    closing_id: int | None = None
    opening_id: int | None = None
    held_out: Callable[[int, int], np.ndarray] | None = None  # which tokens in [start, stop) are not scored

    def split(self, fraction: float) -> tuple["TokenSource", "TokenSource"]:
        """Return all but the last `fraction`, and that."""
        kept = max(1, int(self.tokens * (1 - fraction)))
        return replace(self, tokens=kept), replace(self, start=self.start + kept, tokens=self.tokens - kept)

    def count(self, seq_len: int) -> int:
        return -(-self.tokens // seq_len)

    def ordered(self, indices: np.ndarray, seq_len: int) -> Rows:
        starts = np.asarray(indices, np.int64) * seq_len
        if np.any((starts < 0) | (starts >= self.tokens)):
            raise IndexError(f"there are {self.count(seq_len)} sequences")
        rows = self.read(starts.tolist(), seq_len)
        padding = starts[:, None] + np.arange(seq_len) >= self.tokens
        if not padding.any():
            return rows
        segments = np.zeros_like(rows.tokens) if rows.segments is None else rows.segments
        segments = np.where(padding, segments[:, -1:] + 1, segments)
        return Rows(np.where(padding, 0, rows.tokens), rows.loss_mask & ~padding, segments)

    def shuffled(self, name: str, seed: int, lengths: Sequence[int]) -> Shuffled:
        return _ShuffledChunks(self, name, seed, self.tokens, chunk=math.lcm(*lengths))

    def check_fits(self, seq_len: int) -> None:
        if self.tokens < seq_len:
            raise UserError(
                f"The data has {self.tokens:,} tokens to train on, fewer than one sequence of {seq_len:,}. "
                "Give more data, or lower trainer.seq_len."
            )

    def ids(self, start: int, stop: int) -> np.ndarray:
        return self.shards.read(self.start + start, self.start + min(stop, self.tokens))[0]

    def read(self, starts: Sequence[int], seq_len: int) -> Rows:
        """Return a sequence from each start. After the source's last token comes its first."""
        tokens = np.empty((len(starts), seq_len), np.int64)
        loss_mask = np.empty(tokens.shape, bool)
        opens = np.zeros(tokens.shape, bool)
        for row, position in enumerate(starts):
            done = 0
            while done < seq_len:
                length = min(seq_len - done, self.tokens - position)
                part = row, slice(done, done + length)
                first = self.start + position
                tokens[part], loss_mask[part] = self.shards.read(first, first + length)
                if self.held_out:
                    loss_mask[part] &= ~self.held_out(position, position + length)
                if self.isolate_documents:
                    opens[part][[0, *self.shards.document_starts(first, first + length)]] = True
                done += length
                position = 0
        if not self.isolate_documents:
            return Rows(tokens, loss_mask)
        if self.closing_id is not None:
            opens[:, 1:] |= tokens[:, :-1] == self.closing_id
        if self.opening_id is not None:
            opens |= tokens == self.opening_id
        return Rows(tokens, loss_mask, opens.cumsum(axis=1) - 1)


@dataclass(eq=False)
class _ShuffledChunks(Shuffled):
    """Each epoch rotates the tokens by a new amount, cuts them into chunks and permutes those.

    Every sequence length divides the chunk, so the order is the same at every length. The cursor counts tokens.
    What remains after the last whole chunk comes last. A sequence that reaches past the end of the epoch, or back
    before a change of length, keeps those tokens as context that is not scored.
    """

    chunk: int

    def sequences_per_epoch(self, seq_len: int) -> int:
        return self.source.count(seq_len)

    def advance(self, cursor: int, sequences: int, seq_len: int) -> int:
        epoch, place = self._place(cursor, sequences, seq_len)
        return max(cursor, epoch * self.size + place)

    def rows(self, cursor: int, offsets: Sequence[int], seq_len: int) -> Rows:
        places = [self._place(cursor, offset, seq_len) for offset in offsets]
        rows = self.source.read([self._position(epoch, place) for epoch, place in places], seq_len)
        for loss_mask, (epoch, place) in zip(rows.loss_mask, places, strict=True):
            loss_mask[: max(0, cursor - epoch * self.size - place)] = False
            loss_mask[self.size - place :] = False
        return rows

    def _place(self, cursor: int, offset: int, seq_len: int) -> tuple[int, int]:
        """Return a sequence's epoch, and the tokens of that epoch before it."""
        epoch, place = divmod(cursor, self.size)
        later, number = divmod(place // seq_len + offset, self.source.count(seq_len))
        return epoch + later, number * seq_len

    def _position(self, epoch: int, place: int) -> int:
        chunk, within = divmod(place, self.chunk)
        if chunk < (chunks := self.size // self.chunk):
            chunk = permuted(chunk, chunks, self.seed, self.name, epoch)
        return (_rotation(self.size, self.seed, self.name, epoch) + chunk * self.chunk + within) % self.size


@functools.lru_cache(maxsize=1024)
def _rotation(size: int, seed: int, source: str, epoch: int) -> int:
    return int(generator(seed, f"rotation of {source}", epoch).integers(size))


@dataclass(eq=False)
class DocumentSource(TokenSource):
    """One document a sequence, and a longer one goes on in the next. Padding is not attended to, masked or scored."""

    random_shift: bool = False  # in training, a uniform part of the padding comes before the document

    def __post_init__(self) -> None:
        self._edges: dict[int, np.ndarray] = {}

    def count(self, seq_len: int) -> int:
        return len(self.edges(seq_len)) - 1

    def ordered(self, indices: np.ndarray, seq_len: int) -> Rows:
        indices = np.asarray(indices, np.int64)
        return self.padded(self.edges(seq_len), indices, seq_len, np.zeros(len(indices)))

    def shuffled(self, name: str, seed: int, lengths: Sequence[int]) -> Shuffled:
        return _ShuffledDocuments(self, name, seed, self.count(max(lengths)), self.edges(max(lengths)))

    def check_fits(self, seq_len: int) -> None:
        """Accept any length, since sequences are padded."""

    def edges(self, seq_len: int) -> np.ndarray:
        """Return where each sequence starts, and where the last one ends."""
        if seq_len not in self._edges:
            starts = self._document_starts
            counts = -(-np.diff(starts, append=self.tokens) // seq_len)
            within = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
            self._edges[seq_len] = np.append(np.repeat(starts, counts) + within * seq_len, self.tokens)
        return self._edges[seq_len]

    def padded(self, edges: np.ndarray, indices: np.ndarray, seq_len: int, shifts: np.ndarray) -> Rows:
        """Return the sequences between these edges. `shifts`, in [0, 1), is the part of the padding that leads."""
        lengths = np.minimum(edges[indices + 1] - edges[indices], seq_len)
        places = np.arange(seq_len) - (shifts * (seq_len - lengths + 1)).astype(np.int64)[:, None]
        segments = (places >= 0).astype(np.int64) + (places >= lengths[:, None])
        rows = Rows(np.zeros_like(segments), np.zeros(segments.shape, bool), segments)
        for row, start in enumerate(edges[indices].tolist()):
            document = self.read([start], int(lengths[row]))
            rows.tokens[row, segments[row] == 1] = document.tokens[0]
            rows.loss_mask[row, segments[row] == 1] = document.loss_mask[0]
        return rows

    @functools.cached_property
    def _document_starts(self) -> np.ndarray:
        starts = [np.zeros(1, np.int64)]
        unmasked = replace(self, held_out=None)
        for first in range(0, self.tokens - 1, _SCANNED):  # one token more, to see an edge between two reads
            segments = unmasked.read([first], min(_SCANNED + 1, self.tokens - first)).segments
            starts.append(first + 1 + np.flatnonzero(np.diff(np.asarray(segments))))
        return np.concatenate(starts)


@dataclass(eq=False)
class _ShuffledDocuments(Shuffled):
    edges: np.ndarray  # at the run's longest length. A curriculum's shorter sequences are cut.

    def rows(self, cursor: int, offsets: Sequence[int], seq_len: int) -> Rows:
        shifts = np.zeros(len(offsets))
        if self.source.random_shift:
            shifts = self.uniform(f"shift in {self.name}", cursor, offsets)
        return self.source.padded(self.edges, self.indices(cursor, offsets), seq_len, shifts)


def document_marks(shards: Sequence[Shard], end_id: int | None, key: str) -> tuple[int | None, int | None]:
    """Return the ids that close and that open a document in the shards that have no index."""
    if not (unindexed := [shard for shard in shards if not len(shard.ends)]):
        return None, None
    if openers := {shard.opening_id for shard in unindexed} - {None}:
        for opening_id in (*openers, end_id):  # llm.c's layout is also written with other tokenizers
            if any(opening_id in shard.ids.sample() for shard in unindexed):
                return None, opening_id
    elif end_id is not None:
        return end_id, None
    raise UserError(
        f"data.{key} needs the ends of documents, and {unindexed[0].path} has none. "
        "Set data.tokenizer to the one whose end token separates them, or turn the key off."
    )
