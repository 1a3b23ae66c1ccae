"""Data that is ready to train on, and corpora of random tokens for timing or planning a run without any."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from mdlm.core.rng import generator
from mdlm.data.source import Shuffled, Source
from mdlm.data.tokenizer import Tokenizer
from mdlm.errors import UserError
from mdlm.rows import Rows
from mdlm.vocabulary import Vocabulary

# The names of sources that have a meaning.
VALIDATION = "validation"
IGNORE = "ignore"
SFT = "sft"
GENERAL = "general"
OPTIONAL_SOURCES = (SFT, GENERAL)  # recipes may weigh these though they are absent; any other is a typo
SYNTHETIC_TOKENS = 60 * 10**9
# Where the ten conversations of a sequence end, as fractions of it. Each is longer than the one before.
_ENDS = 0.99 * np.cumsum(range(11)) / 55


@dataclass(frozen=True)
class Corpus:
    vocabulary: Vocabulary
    tokenizer: Tokenizer | None
    sources: dict[str, Source]
    weights: dict[str, float]  # by source; they need not add up to 1
    validation: Source  # if it has no tokens, the run does not validate
    fingerprint: str  # of the training tokens and of how sequences are made from them, wherever the files lie
    origin: str = "data"
    contents: dict[str, str] = field(default_factory=dict)  # what each source, and the validation, is made of
    notes: tuple[str, ...] = ()

    def default_seq_len(self) -> int:
        if self.vocabulary.image is None:
            raise UserError("trainer.seq_len= is required for text. Set it to 1 or more.")
        return self.vocabulary.image.length

    def describe(self) -> str:
        tokenizer = f"tokenizer {self.tokenizer.name}, " if self.tokenizer else ""
        ids = self.vocabulary.image or f"{tokenizer}vocabulary {self.vocabulary.size:,}"
        lines = [f"{self.origin}: {ids}"]
        sizes = {
            name: f"{source.tokens:,} tokens" + (f" ({self.contents[name]})" if name in self.contents else "")
            for name, source in {**self.sources, VALIDATION: self.validation}.items()
        }
        if len(self.sources) <= 1:
            lines.append("; validation ".join(sizes.values()))
        else:
            width = max(map(len, sizes))
            total = sum(self.weights.values()) or 1
            for name in self.sources:
                lines.append(f"├── {name:{width}}  {self.weights[name] / total:8.1%}  {sizes[name]}")
            lines.append(f"└── {VALIDATION:{width}}  held out  {sizes[VALIDATION]}")
        return "\n".join([*lines, *self.notes])


@dataclass
class RandomTokens(Source):
    vocab_size: int
    tokens: int
    seed: int
    eos_padding: int | None = None  # if given, every sequence is laid out as the same packed chat

    def count(self, seq_len: int) -> int:
        return max(1, self.tokens // seq_len)

    def ordered(self, indices: np.ndarray, seq_len: int) -> Rows:
        tokens = np.empty((len(indices), seq_len), np.int64)
        for row, index in zip(tokens, indices, strict=True):
            row[:] = generator(self.seed, "random tokens", index).integers(self.vocab_size, size=seq_len)
        if self.eos_padding is None:
            return Rows(tokens, np.ones(tokens.shape, bool))
        edges = np.ceil(_ENDS * seq_len).astype(np.int64)
        places = np.tile(np.arange(seq_len), (len(indices), 1))
        segments = np.searchsorted(edges, places, "right") - 1
        start = edges[segments]
        end = edges.take(segments + 1, mode="clip")
        loss_mask = (places >= start + (end - start) // 4) & (places < end)
        is_late = places >= np.maximum(end - self.eos_padding, (start + end + 1) // 2)
        return Rows(tokens, loss_mask, segments, loss_mask & is_late)

    def shuffled(self, name: str, seed: int, lengths: Sequence[int]) -> Shuffled:
        return _ShuffledByTokens(self, name, seed, self.count(max(lengths)))

    def remark(self, seq_len: int) -> str | None:
        chat = "each sequence is taken to hold ten conversations, of which a quarter is prompt"
        return None if self.eos_padding is None else chat


class _ShuffledByTokens(Shuffled):
    """An epoch has more sequences when they are shorter, as one of real text does."""

    def sequences_per_epoch(self, seq_len: int) -> int:
        return self.source.count(seq_len)


def random_corpus(vocab_size: int) -> Corpus:
    """Return uniform random tokens, more than any run will use."""
    vocabulary = Vocabulary(vocab_size, mask_id=vocab_size)
    sources: dict[str, Source] = {GENERAL: RandomTokens(vocab_size, tokens=2**44, seed=0)}
    validation = RandomTokens(vocab_size, tokens=2**16, seed=1)
    fingerprint = f"random-{vocab_size}"
    return Corpus(vocabulary, None, sources, {GENERAL: 1.0}, validation, fingerprint, "random tokens")


def synthetic_corpus(vocabulary: Vocabulary, weights: Mapping[str, float], eos_padding: int | None) -> Corpus:
    """Return sources of equal size. With `eos_padding`, SFT is packed chat, or every source if none is SFT."""
    sources: dict[str, Source] = {}
    for seed, name in enumerate(weights, start=1):
        padding = eos_padding if name == SFT or SFT not in weights else None
        sources[name] = RandomTokens(vocabulary.size, SYNTHETIC_TOKENS // len(weights), seed, padding)
    validation = RandomTokens(vocabulary.size, 2**22, 0, eos_padding)
    contents = dict.fromkeys([*weights, VALIDATION], "synthetic")
    return Corpus(vocabulary, None, sources, dict(weights), validation, "not downloaded", contents=contents)
