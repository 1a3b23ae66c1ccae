"""Pretraining data with one document a row, and padding in the rest."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from mdlm.core.rng import generator
from mdlm.data.source import Shuffled, Source
from mdlm.data.token_source import TokenSource
from mdlm.rows import Rows

_SCANNED = 2**22  # tokens at a time, in the search for documents


@dataclass(eq=False)
class DocumentSource(Source):
    """A document that is longer than a row goes on in the next. Padding is not attended to, masked or scored."""

    packed: TokenSource  # which tells its documents apart
    random_shift: bool = False  # in training, a uniform part of the padding comes before the document

    def __post_init__(self) -> None:
        self.tokens = self.packed.tokens
        self._edges: dict[int, np.ndarray] = {}

    def split(self, fraction: float) -> tuple["DocumentSource", "DocumentSource"]:
        kept, held_out = self.packed.split(fraction)
        return DocumentSource(kept, self.random_shift), DocumentSource(held_out, self.random_shift)

    def count(self, seq_len: int) -> int:
        return len(self.edges(seq_len)) - 1

    def ordered(self, indices: np.ndarray, seq_len: int) -> Rows:
        edges, indices = self.edges(seq_len), np.asarray(indices, np.int64)
        return self.padded(edges[indices], edges[indices + 1], seq_len, np.zeros(len(indices)))

    def shuffled(self, name: str, seed: int, lengths: Sequence[int]) -> Shuffled:
        return _ShuffledDocuments(self, name, seed, max(lengths))

    def edges(self, seq_len: int) -> np.ndarray:
        """Where each row starts, and where the last one ends."""
        if seq_len not in self._edges:
            starts = self._document_starts
            rows = -(-np.diff(starts, append=self.tokens) // seq_len)
            within = np.arange(rows.sum()) - np.repeat(rows.cumsum() - rows, rows)
            self._edges[seq_len] = np.append(np.repeat(starts, rows) + within * seq_len, self.tokens)
        return self._edges[seq_len]

    def padded(self, starts: np.ndarray, stops: np.ndarray, seq_len: int, shifts: np.ndarray) -> Rows:
        """`shifts`, in [0, 1), say how much of each row's padding comes first."""
        lengths = np.minimum(stops - starts, seq_len)
        before = (shifts * (seq_len - lengths + 1)).astype(np.int64)
        tokens, loss_mask = np.zeros((len(starts), seq_len), np.int64), np.zeros((len(starts), seq_len), bool)
        for row, (start, length, at) in enumerate(np.column_stack([starts, lengths, before]).tolist()):
            document = self.packed.read([start], length)
            tokens[row, at : at + length], loss_mask[row, at : at + length] = (
                document.tokens,
                document.loss_mask,
            )
        places = np.arange(seq_len) - before[:, None]
        return Rows(tokens, loss_mask, (places >= 0).astype(np.int64) + (places >= lengths[:, None]))

    @functools.cached_property
    def _document_starts(self) -> np.ndarray:
        starts, packed = [np.zeros(1, np.int64)], replace(self.packed, held_out=None)
        for first in range(0, self.tokens - 1, _SCANNED):  # one token more, to see an edge between two reads
            segments = packed.read([first], min(_SCANNED + 1, self.tokens - first)).segments
            assert segments is not None
            starts.append(first + 1 + np.flatnonzero(np.diff(segments[0])))
        return np.concatenate(starts)


class _ShuffledDocuments(Shuffled):
    """The rows are those of the run's longest length. While a curriculum keeps them shorter, they are cut."""

    source: DocumentSource

    def __init__(self, source: DocumentSource, name: str, seed: int, longest: int) -> None:
        super().__init__(source, name, seed, source.count(longest))
        self.edges = source.edges(longest)

    def rows(self, cursor: int, offsets: Sequence[int], seq_len: int) -> Rows:
        indices, shifts = self.indices(cursor, offsets), np.zeros(len(offsets))
        if self.source.random_shift:
            shifts = np.array(
                [generator(self.seed, f"shift in {self.name}", cursor + at).random() for at in offsets]
            )
        return self.source.padded(self.edges[indices], self.edges[indices + 1], seq_len, shifts)
