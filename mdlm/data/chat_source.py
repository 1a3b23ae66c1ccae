"""Instruction data: one conversation a row."""

from collections.abc import Sequence

import numpy as np

from mdlm.data.source import Shuffled, Source
from mdlm.data.tape import Tape
from mdlm.errors import UserError
from mdlm.rows import Rows

_START, _TOKENS, _FIRST_ANSWER, _LAST_ANSWER_END = range(4)


class ChatSource(Source):
    """A row is the conversation through its last answer, then `tail` end tokens, then padding.

    Answers and the tail are maskable. The tail teaches the model to fill a canvas that is longer than its
    answer. Its length is fixed, so a row's loss depends neither on the row length nor on its neighbours.
    """

    def __init__(self, tape: Tape, end_id: int | None, tail: int, records: np.ndarray | None = None) -> None:
        self.tape, self.end_id = tape, end_id
        self.tail = 0 if end_id is None else tail
        self._records = _records_of(tape) if records is None else records  # (records, 4)
        self.tokens = int(self._records[:, _TOKENS].sum())

    def split(self, fraction: float) -> tuple["ChatSource", "ChatSource"]:
        """All but the last `fraction` of the records, and those."""
        kept = max(1, int(len(self._records) * (1 - fraction)))
        return self._only(slice(kept)), self._only(slice(kept, None))

    def count(self, seq_len: int) -> int:
        return len(self._records)

    def ordered(self, indices: np.ndarray, seq_len: int) -> Rows:
        records = self._records[np.asarray(indices, np.int64)]
        tokens = np.full((len(records), seq_len), self.end_id or 0, np.int64)
        maskable = np.zeros(tokens.shape, bool)
        for row, (start, length) in enumerate(records[:, [_START, _LAST_ANSWER_END]].tolist()):
            self.tape.read(start, tokens[row, :length], maskable[row, :length], None)
        past_answer = np.arange(seq_len) - records[:, [_LAST_ANSWER_END]]
        padding = past_answer >= self.tail
        maskable |= (past_answer >= 0) & ~padding
        self.tape.spare_mask_tokens(tokens, maskable)
        return Rows(tokens, maskable, padding.astype(np.int64), maskable & (past_answer >= 0))

    def shuffled(self, name: str, seed: int, lengths: Sequence[int]) -> Shuffled:
        answered = self._only(self._records[:, _FIRST_ANSWER] < max(lengths))
        if not answered.tokens:
            raise UserError(
                f"No record of {name} reaches its answer in a row of {max(lengths):,} tokens: the shortest "
                f"prompt has {self._records[:, _FIRST_ANSWER].min():,}. Raise trainer.seq_len."
            )
        return Shuffled(answered, name, seed, answered.count(max(lengths)))

    def losses(self, seq_len: int) -> str | None:
        lost = int(np.sum(self._records[:, _FIRST_ANSWER] >= seq_len))
        cut = int(np.sum(self._records[:, _LAST_ANSWER_END] > seq_len)) - lost
        if not cut and not lost:
            return None
        total = len(self._records)
        return f"at length {seq_len:,}, {cut:,} of {total:,} records are cut and {lost:,} lose their answer"

    def _only(self, which: slice | np.ndarray) -> "ChatSource":
        return ChatSource(self.tape, self.end_id, self.tail, self._records[which])


def _records_of(tape: Tape) -> np.ndarray:
    parts = []
    for shard, start in zip(tape.shards, tape.starts, strict=False):
        assert shard.ends is not None and shard.answers is not None
        ends = shard.ends[:]
        tokens = np.diff(ends, prepend=0)
        parts.append(np.column_stack([start + ends - tokens, tokens, shard.answers[:].reshape(-1, 2)]))
    return np.concatenate(parts)
