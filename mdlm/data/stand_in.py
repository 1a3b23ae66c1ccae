"""What a dry run plans with when the data is not at hand."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np

from mdlm.data.corpus import Corpus
from mdlm.data.names import GENERAL, IGNORE, SFT, VALIDATION
from mdlm.data.source import RandomTokens
from mdlm.data.tokenizer import Tokenizer
from mdlm.rows import Rows
from mdlm.vocabulary import Vocabulary

STAND_IN_TOKENS = 60 * 10**9
_HELD_OUT = 2**22
# Where the ten conversations of a row end, as parts of it. Each is longer than the one before.
_ENDS = 0.99 * np.cumsum(range(11)) / 55


@dataclass
class RandomChat(RandomTokens):
    """All rows are laid out alike, so that the cost of any one of them holds for the run."""

    tail: int

    def ordered(self, indices: np.ndarray, seq_len: int) -> Rows:
        edges, places = np.ceil(_ENDS * seq_len).astype(np.int64), np.arange(seq_len)
        segments = np.searchsorted(edges, places, "right") - 1
        start, end = edges[segments], edges.take(segments + 1, mode="clip")
        loss_mask = (places >= start + (end - start) // 4) & (places < end)
        tail = loss_mask & (places >= np.maximum(end - self.tail, (start + end + 1) // 2))
        loss_mask, segments, tail = (np.tile(each, (len(indices), 1)) for each in (loss_mask, segments, tail))
        return Rows(super().ordered(indices, seq_len).tokens, loss_mask, segments, tail)

    def remark(self, seq_len: int) -> str:
        return "each row is taken to hold ten conversations, of which a quarter is prompt"


def stand_in(
    origin: str,
    vocabulary: Vocabulary,
    tokenizer: Tokenizer | None,
    named: Collection[str],
    weights: Mapping[str, float] | None,
    packed_tail: int | None,
    note: str,
) -> Corpus:
    """`named` are the sources that the config speaks of. With `packed_tail`, chat is packed with that tail."""
    names = set(named) - {VALIDATION, IGNORE} or {GENERAL if packed_tail is None else SFT}

    def source(name: str, tokens: int, seed: int) -> RandomTokens:
        if packed_tail is not None and (name == SFT or SFT not in names):
            return RandomChat(vocabulary.size, tokens, seed, packed_tail)
        return RandomTokens(vocabulary.size, tokens, seed)

    return Corpus(
        vocabulary,
        tokenizer,
        {
            name: source(name, STAND_IN_TOKENS // len(names), seed)
            for seed, name in enumerate(sorted(names), start=1)
        },
        {name: weights[name] if weights else 1.0 for name in sorted(names)},
        source(SFT, _HELD_OUT, seed=0),
        fingerprint="not downloaded",
        origin=origin,
        contents=dict.fromkeys([*names, VALIDATION], "stand-in"),
        notes=(note,),
    )
