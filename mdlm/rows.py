"""A batch of clean sequences on the host: what data hands to an objective."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Rows:
    """Every array but `sources` is (sequences, length)."""

    tokens: np.ndarray  # int64
    loss_mask: np.ndarray  # bool: may be masked and scored; not prompts, not padding
    # Tokens attend only within a run of equal numbers, which never fall along a sequence. Documents and
    # padding are kept apart this way. None: the whole sequence is one segment.
    segments: np.ndarray | None = None
    # bool: scored end tokens that pad an answer. The loss is also reported without them.
    eos_padding: np.ndarray | None = None
    sources: np.ndarray | None = None  # (sequences,): in a mixture, the number of each one's source
    end_id: int | None = None  # the tokenizer's end-of-text

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def length(self) -> int:
        return self.tokens.shape[1]

    def __getitem__(self, which: slice | np.ndarray) -> "Rows":
        return Rows(
            self.tokens[which],
            self.loss_mask[which],
            None if self.segments is None else self.segments[which],
            None if self.eos_padding is None else self.eos_padding[which],
            None if self.sources is None else self.sources[which],
            self.end_id,
        )

    @staticmethod
    def join(parts: Sequence["Rows"]) -> "Rows":
        def optional(arrays: list[np.ndarray | None], dtype: type) -> np.ndarray | None:
            if all(array is None for array in arrays):
                return None
            pairs = zip(arrays, parts, strict=True)
            return np.concatenate([np.zeros(p.tokens.shape, dtype) if a is None else a for a, p in pairs])

        sources = [part.sources for part in parts if part.sources is not None]
        return Rows(
            np.concatenate([part.tokens for part in parts]),
            np.concatenate([part.loss_mask for part in parts]),
            optional([part.segments for part in parts], np.int64),
            optional([part.eos_padding for part in parts], np.bool_),
            np.concatenate(sources) if len(sources) == len(parts) else None,
            parts[0].end_id,
        )
