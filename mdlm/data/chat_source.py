"""Instruction data: examples of a prompt and its answer, one to a sequence or several."""

import bisect
import functools
import hashlib
import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mdlm.core.rng import generator
from mdlm.data.shard import ConcatenatedShards
from mdlm.data.source import Shuffled, Source
from mdlm.errors import UserError
from mdlm.rows import Rows

SHORT_EOS_PADDING = 16
_LONG_EOS_PADDING = 128


class ChatSource(Source):
    """A sequence is a prompt and its answer, then EOS padding, then padding that is not scored.

    The EOS padding teaches the model to fill a canvas that is longer than its answer. Each example has its own, so
    its loss depends neither on the sequence length nor on its neighbours.
    """

    is_chat = True

    def __init__(self, shards: ConcatenatedShards, end_id: int | None, examples: np.ndarray) -> None:
        self.shards = shards
        self.end_id = end_id
        self._examples = examples
        self._starts, sizes, self._prompt_lengths, self._lengths, self._eos_padding = examples.T
        self._packings: dict[int, Packing] = {}
        self.tokens = int(sizes.sum())
        self.longest = int(self._lengths.max(initial=0))

    def only(self, which: slice | np.ndarray) -> "ChatSource":
        return type(self)(self.shards, self.end_id, self._examples[which])

    def split(self, fraction: float) -> tuple["ChatSource", "ChatSource"]:
        """Return all but the last `fraction` of the examples, and those."""
        kept = max(1, int(len(self._examples) * (1 - fraction)))
        return self.only(slice(kept)), self.only(slice(kept, None))

    def count(self, seq_len: int) -> int:
        return len(self._examples)

    def ordered(self, indices: np.ndarray, seq_len: int) -> Rows:
        return self.laid_out([[index] for index in indices], seq_len)

    def laid_out(self, members: Sequence[Sequence[int] | np.ndarray], seq_len: int) -> Rows:
        """Return a sequence for each list of examples. Each example is a segment, and so is the padding."""
        tokens = np.full((len(members), seq_len), self.end_id or 0, np.int64)
        loss_mask, eos_padding, opens = np.zeros((3, *tokens.shape), bool)
        for row, examples in enumerate(members):
            at = 0
            for example in examples:
                start = int(self._starts[example])
                end = min(at + int(self._lengths[example]), seq_len)
                tokens[row, at:end], loss_mask[row, at:end] = self.shards.read(start, start + end - at)
                at = end + int(self._eos_padding[example])
                eos_padding[row, end:at] = self.end_id != self.shards.vocabulary.mask_id
                opens[row, at : at + 1] = True
        return Rows(tokens, loss_mask | eos_padding, opens.cumsum(axis=1), eos_padding)

    def shuffled(self, name: str, seed: int, lengths: Sequence[int]) -> Shuffled:
        self._check_answered(name, max(lengths))
        answered = self.only(self._prompt_lengths < max(lengths))
        return Shuffled(answered, name, seed, answered.count(max(lengths)))

    def remark(self, seq_len: int) -> str | None:
        lost = int(np.sum(self._prompt_lengths >= seq_len))
        cut = int(np.sum(self._lengths > seq_len)) - lost
        if not cut and not lost:
            return None
        return f"{cut:,} of {len(self._examples):,} answers are cut and {lost:,} are left out"

    def repeats_of(self, others: Sequence["ChatSource"]) -> np.ndarray:
        """Return which examples have the tokens of one in `others`. Only those of a matching length are read."""
        known = {other._digest(example) for other in others for example in range(len(other._examples))}
        repeated = np.isin(self._lengths, [length for other in others for length in other._lengths])
        repeated[repeated] = [self._digest(example) in known for example in np.flatnonzero(repeated).tolist()]
        return repeated

    def _digest(self, example: int) -> bytes:
        start = int(self._starts[example])
        return hashlib.sha256(self.shards.read(start, start + int(self._lengths[example]))[0].data).digest()

    def _check_answered(self, name: str, seq_len: int) -> None:
        if (shortest := self._prompt_lengths.min()) >= seq_len:
            raise UserError(
                f"No record of {name} reaches its answer in a sequence of {seq_len:,} tokens: the shortest "
                f"prompt has {shortest:,}. Raise trainer.seq_len."
            )


class PackedChat(ChatSource):
    """Which examples share a sequence depends on their lengths and the sequence's, and not on the seed."""

    def count(self, seq_len: int) -> int:
        return len(self.packing(seq_len))

    def ordered(self, indices: np.ndarray, seq_len: int) -> Rows:
        return self.laid_out([self.packing(seq_len)[index] for index in indices], seq_len)

    def shuffled(self, name: str, seed: int, lengths: Sequence[int]) -> Shuffled:
        self._check_answered(name, min(lengths))
        return _ShuffledPacks(self, name, seed, min(lengths))

    def remark(self, seq_len: int) -> str | None:
        count = self.count(seq_len)
        full = self.packing(seq_len).filled / max(1, count * seq_len)
        answers = np.sum(self._prompt_lengths < seq_len)
        fill = f"{answers:,} answers with prompts and EOS padding fill {full:.1%} of {count:,} sequences"
        return "; ".join(filter(None, (fill, super().remark(seq_len))))

    def packing(self, seq_len: int, without: Sequence[np.ndarray] = ()) -> "Packing":
        """Pack the examples that reach their answer, less those in `without`. One that is too long is cut."""
        if not without and seq_len in self._packings:
            return self._packings[seq_len]
        wanted = self._prompt_lengths < seq_len
        for examples in without:
            wanted[examples] = False
        sizes = np.minimum(self._lengths[wanted] + self._eos_padding[wanted], seq_len)
        packing = Packing(np.flatnonzero(wanted), sizes, seq_len)
        return packing if without else self._packings.setdefault(seq_len, packing)


def examples_of(shards: ConcatenatedShards, mean_padding: int | None, varied: bool) -> np.ndarray:
    """Return each example's start, its tokens, where its answer starts and ends, and its EOS padding: (n, 5).

    If all had the same padding, the size of the canvas would give the length of the answer away.
    """
    parts = []
    for shard, start in zip(shards.shards, shards.starts, strict=False):
        assert shard.answers is not None
        ends = shard.ends[:]
        tokens = np.diff(ends, prepend=0)
        parts.append(np.column_stack([start + ends - tokens, tokens, shard.answers[:].reshape(-1, 2)]))
    examples = np.concatenate(parts)
    random = generator(0, "answer tails")
    if mean_padding is not None:
        spread = mean_padding if varied else 0
        padding = random.integers(mean_padding - spread, mean_padding + spread + 1, len(examples))
    elif varied:
        # A canvas that grows overshoots in proportion to the answer. A few long paddings serve a fixed canvas.
        is_long = generator(0, "long answer tails").random(len(examples)) < 1 / 8
        least_limit = np.where(is_long, _LONG_EOS_PADDING, SHORT_EOS_PADDING)
        padding = random.integers(np.maximum(examples[:, 3] - examples[:, 2], least_limit) + 1)
    else:
        padding = np.full(len(examples), SHORT_EOS_PADDING)
    return np.column_stack([examples, padding])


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


class _ShuffledPacks(Shuffled):
    """When the sequence length changes, the rest of the epoch is packed anew, so each example still comes once."""

    def __init__(self, source: PackedChat, name: str, seed: int, shortest: int) -> None:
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
