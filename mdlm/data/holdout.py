"""Keeps validation data out of training, by its content.

Only the validation data is read in advance. A training sequence is compared as it is drawn, so a run on a large corpus
starts at once, and the cost is linear in what it reads.
"""

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from mdlm.data.chat_source import ChatSource
from mdlm.data.token_source import TokenSource
from mdlm.errors import UserError

FileSource = TokenSource | ChatSource

WINDOW = 64  # tokens; a shorter match counts only if it is a whole document
_MOST_REPEATED = 0.5  # of a source
_SHORTEST_END = 1024  # tokens, of an end that has been shortened
_STRETCH = 2**18  # tokens that are hashed at a time
_BASE = 0x9E3779B97F4A7C15  # odd, so it has an inverse modulo 2^64
_INVERSE = pow(_BASE, -1, 2**64)


def split_off_ends(
    sources: Mapping[str, FileSource], fraction: float, end_id: int | None, notes: list[str]
) -> tuple[dict[str, FileSource], list[FileSource]]:
    """Return the sources less their last `fraction` and its repeats, and those ends.

    A source that mostly repeats its end, as one that was copied many times over does, holds out a shorter one. If it
    has too little text of its own for that, it holds out nothing. The exception is a corpus whose documents each repeat
    a phrase over and over: no document is a copy of another, and the end is a fair sample of its kind.
    """
    fractions = dict.fromkeys(sources, fraction)
    while True:
        splits = {name: source.split(fractions[name]) for name, source in sources.items()}
        ends: list[FileSource] = [end for _, end in splits.values() if end.tokens]
        cleaned = _without({name: kept for name, (kept, _) in splits.items()}, ends, end_id)
        repetitive = [name for name in sources if cleaned[name][1] > _MOST_REPEATED and fractions[name]]
        if not repetitive:
            break
        for name in repetitive:
            fractions[name] = fractions[name] / 8 if splits[name][1].tokens >= 8 * _SHORTEST_END else 0
    if not ends and all(_ends_within_a_document(source, fraction, end_id) for source in sources.values()):
        notes.append(
            "This text is a phrase over and over, so val/nelbo measures only how well that is learnt."
        )
        splits = {name: source.split(fraction) for name, source in sources.items()}
        return {name: kept for name, (kept, _) in splits.items()}, [
            end for _, end in splits.values() if end.tokens
        ]
    for name, own in fractions.items():
        if own < fraction:
            part = f"only its last {100 * own:.2g}%" if own else "none of it"
            notes.append(f"{name} mostly repeats itself, so {part} is held out. See data.allow_overlap.")
    return _checked(cleaned, notes), ends


def without_validation(
    sources: Mapping[str, FileSource], validation: Sequence[FileSource], end_id: int | None, notes: list[str]
) -> dict[str, FileSource]:
    """Return the sources less what they share with `validation`."""
    return _checked(_without(sources, validation, end_id), notes)


def _ends_within_a_document(source: FileSource, fraction: float, end_id: int | None) -> bool:
    if not isinstance(source, TokenSource):
        return False
    kept, _ = source.split(fraction)
    return end_id not in source.ids(kept.tokens - 1, source.tokens - 1)


def _without(
    sources: Mapping[str, FileSource], validation: Sequence[FileSource], end_id: int | None
) -> dict[str, tuple[FileSource, float]]:
    """Return each source less its repeats of `validation`, and the fraction that those are."""
    chats = [part for part in validation if isinstance(part, ChatSource)]
    texts = [part for part in validation if isinstance(part, TokenSource)]
    # The stretches overlap, so that every short document is whole in one of them.
    size = _STRETCH + WINDOW + 1
    stretches = (text.ids(at, at + size) for text in texts for at in range(0, text.tokens, _STRETCH))
    hashes = HeldOutText(stretches, end_id)
    cleaned: dict[str, tuple[FileSource, float]] = {}
    for name, source in sources.items():
        if isinstance(source, ChatSource):
            repeated = source.repeats_of(chats)
            cleaned[name] = source.only(~repeated), float(repeated.mean())
        else:
            repeats = functools.partial(hashes.find_in, source)
            starts = range(0, source.tokens, max(1024, source.tokens // 64))
            sample = np.concatenate([repeats(start, start + 1024) for start in starts])
            cleaned[name] = replace(source, held_out=repeats), float(sample.mean())
    return cleaned


def _checked(cleaned: Mapping[str, tuple[FileSource, float]], notes: list[str]) -> dict[str, FileSource]:
    for name, (_, repeated) in cleaned.items():
        if repeated > _MOST_REPEATED:
            raise UserError(
                f"{repeated:.0%} of the source {name} is also validation data, which is never trained on. Remove "
                "the copies, or name other validation data. To measure recall, set data.allow_overlap=true."
            )
        if repeated:
            notes.append(f"In {name}: about {100 * repeated:.2g}% is validation data, and not learnt.")
    return {name: source for name, (source, _) in cleaned.items()}


class HeldOutText:
    """The hashes of the windows that tile each validation document, and of the documents shorter than one."""

    def __init__(self, stretches: Iterable[np.ndarray], end_id: int | None) -> None:
        self._end_id = end_id
        hashes = [np.empty(0, np.uint64)]
        for tokens in stretches:
            starts, stops = self._documents(tokens)
            counts = -(-(stops - starts) // WINDOW)
            within = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
            starts = np.repeat(starts, counts)
            window_stops = np.minimum(starts + WINDOW * (within + 1), np.repeat(stops, counts))
            hashes.append(_Hashes(tokens).between(np.maximum(window_stops - WINDOW, starts), window_stops))
        self._hashes = np.sort(np.concatenate(hashes))
        # Looking up their top bits rules out 97% of hashes, and spares those the slower search.
        bits = len(self._hashes).bit_length() + 5
        self._shift = np.uint64(64 - bits)
        self._has_top_bits = np.zeros(2**bits, bool)
        self._has_top_bits[self._hashes >> self._shift] = True

    def find(self, tokens: np.ndarray) -> np.ndarray:
        """Return which of `tokens` repeat validation text. Those within a window of either end may be missed."""
        hashes = _Hashes(tokens)
        repeated = np.zeros(len(tokens), bool)
        for start in self._known(hashes.of_windows()):
            repeated[start : start + WINDOW] = True
        starts, stops = self._documents(tokens)
        for document in self._known(hashes.between(starts, stops)):
            repeated[starts[document] : stops[document]] = True
        return repeated

    def find_in(self, source: TokenSource, start: int, stop: int) -> np.ndarray:
        """Return which of a source's tokens in [start, stop) repeat validation text, judged with their neighbours."""
        first = max(0, start - WINDOW)
        return self.find(source.ids(first, stop + WINDOW))[start - first : stop - first]

    def _known(self, hashes: np.ndarray) -> np.ndarray:
        """Return the places of those of `hashes` that the validation text has."""
        places = self._has_top_bits[(hashes >> self._shift).view(np.int64)].nonzero()[0]
        nearest = self._hashes.take(self._hashes.searchsorted(hashes[places]), mode="clip")
        return places[nearest == hashes[places]]

    def _documents(self, tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return where the runs between end tokens start and stop."""
        ends = np.flatnonzero(tokens == self._end_id) if self._end_id is not None else np.empty(0, np.int64)
        return np.concatenate([[0], ends + 1]), np.concatenate([ends, [len(tokens)]])


class _Hashes:
    """A polynomial hash of any run of `tokens`, from prefix sums (Karp and Rabin, 1987)."""

    def __init__(self, tokens: np.ndarray) -> None:
        bits = len(tokens).bit_length()
        self._inverse_powers = _powers(_INVERSE, bits)
        self._sums = np.zeros(len(tokens) + 1, np.uint64)
        terms = (tokens + 1).astype(np.uint64) * _powers(_BASE, bits)[1 : len(tokens) + 1]
        np.cumsum(terms, out=self._sums[1:])

    def between(self, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        return (self._sums[stops] - self._sums[starts]) * self._inverse_powers[starts]

    def of_windows(self) -> np.ndarray:
        differences = self._sums[WINDOW:] - self._sums[:-WINDOW]
        return differences * self._inverse_powers[: len(differences)]


@functools.cache
def _powers(base: int, bits: int) -> np.ndarray:
    """Return the first 2^bits powers of `base`, modulo 2^64."""
    factors = np.full(2**bits, base, np.uint64)
    factors[0] = 1
    return factors.cumprod()
