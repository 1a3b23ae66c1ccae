"""Instruction data: one answer and its prompt a sequence."""

import hashlib
from collections.abc import Sequence

import numpy as np

from mdlm.core.rng import generator
from mdlm.data.source import Shuffled, Source
from mdlm.data.tape import ConcatenatedShards
from mdlm.errors import UserError
from mdlm.rows import Rows

SHORT_TAIL, _LONG_TAIL, _LONG_TAIL_SHARE = 16, 128, 1 / 8


class ChatSource(Source):
    """A sequence is a prompt and its answer, then a tail of end tokens, then padding.

    The answer and the tail are maskable. The tail teaches the model to fill a canvas that is longer than its
    answer. Each record keeps its own, so its loss depends neither on the row length nor on its neighbours.
    """

    def __init__(self, tape: ConcatenatedShards, end_id: int | None, records: np.ndarray) -> None:
        self.tape, self.end_id, self._records = tape, end_id, records
        self._starts, sizes, self._first_answers, self._answer_ends, self._tails = records.T
        self.tokens = int(sizes.sum())

    @property
    def longest(self) -> int:
        """Tokens in the longest prompt and answer."""
        return int(self._answer_ends.max(initial=0))

    def split(self, fraction: float) -> tuple["ChatSource", "ChatSource"]:
        """All but the last `fraction` of the records, and those."""
        kept = max(1, int(len(self._records) * (1 - fraction)))
        return self.only(slice(kept)), self.only(slice(kept, None))

    def count(self, seq_len: int) -> int:
        return len(self._records)

    def ordered(self, indices: np.ndarray, seq_len: int) -> Rows:
        return self.laid_out([[index] for index in indices], seq_len)

    def laid_out(self, members: Sequence[Sequence[int] | np.ndarray], seq_len: int) -> Rows:
        """A row for each list of records. Each record is a segment, and so is the padding."""
        tokens = np.full((len(members), seq_len), self.end_id or 0, np.int64)
        loss_mask, tail, opens = (np.zeros(tokens.shape, bool) for _ in range(3))
        for row, records in enumerate(members):
            at = 0
            for record in records:
                end = at + int(self._answer_ends[record])
                self.tape.read(int(self._starts[record]), tokens[row, at:end], loss_mask[row, at:end], None)
                at = end + int(self._tails[record])
                tail[row, end:at] = opens[row, at : at + 1] = True
        loss_mask |= tail
        self.tape.spare_mask_tokens(tokens, loss_mask)
        return Rows(tokens, loss_mask, opens.cumsum(axis=1), loss_mask & tail)

    def shuffled(self, name: str, seed: int, lengths: Sequence[int]) -> Shuffled:
        self._check_answered(name, max(lengths))
        answered = self.only(self._first_answers < max(lengths))
        return Shuffled(answered, name, seed, answered.count(max(lengths)))

    def remark(self, seq_len: int) -> str | None:
        lost = int(np.sum(self._first_answers >= seq_len))
        cut = int(np.sum(self._answer_ends > seq_len)) - lost
        if not cut and not lost:
            return None
        return f"{cut:,} of {len(self._records):,} answers are cut and {lost:,} are left out"

    def repeats_of(self, others: Sequence["ChatSource"]) -> np.ndarray:
        """Return which records have the tokens of one in `others`. Only those of a matching length are read."""
        known = {other._digest(record) for other in others for record in range(len(other._records))}
        lengths = [length for other in others for length in other._answer_ends]
        repeated = np.isin(self._answer_ends, lengths)
        for record in np.flatnonzero(repeated).tolist():
            repeated[record] = self._digest(record) in known
        return repeated

    def _digest(self, record: int) -> bytes:
        start = int(self._starts[record])
        return hashlib.sha256(self.tape.ids(start, start + int(self._answer_ends[record])).data).digest()

    def _check_answered(self, name: str, seq_len: int) -> None:
        if (shortest := self._first_answers.min()) >= seq_len:
            raise UserError(
                f"No record of {name} reaches its answer in a row of {seq_len:,} tokens: the shortest "
                f"prompt has {shortest:,}. Raise trainer.seq_len."
            )

    def only(self, which: slice | np.ndarray) -> "ChatSource":
        return type(self)(self.tape, self.end_id, self._records[which])


def records_of(tape: ConcatenatedShards, tail: int | None, varied: bool) -> np.ndarray:
    """Where each starts on the tape, its tokens, where its first answer starts, where its last ends, and its tail.

    If all tails were alike, the size of the canvas would give the length of the answer away.
    """
    parts = []
    for shard, start in zip(tape.shards, tape.starts, strict=False):
        assert shard.ends is not None and shard.answers is not None
        ends = shard.ends[:]
        tokens = np.diff(ends, prepend=0)
        parts.append(np.column_stack([start + ends - tokens, tokens, shard.answers[:].reshape(-1, 2)]))
    records, random = np.concatenate(parts), generator(0, "answer tails")
    if tail is not None:
        spread = tail if varied else 0
        tails = random.integers(tail - spread, tail + spread + 1, len(records))
    elif varied:
        # A canvas that grows overshoots in proportion to the answer. A few long tails serve a fixed canvas.
        is_long = generator(0, "long answer tails").random(len(records)) < _LONG_TAIL_SHARE
        answer_lengths = records[:, 3] - records[:, 2]
        tails = random.integers(np.maximum(answer_lengths, np.where(is_long, _LONG_TAIL, SHORT_TAIL)) + 1)
    else:
        tails = np.full(len(records), SHORT_TAIL)
    return np.column_stack([records, tails])
