"""A file of token ids, memory-mapped."""

import bisect
import functools
import mmap
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from mdlm.errors import UserError

_WINDOW = 4096
# A map holds a file descriptor, of which macOS gives a process 256. The least recently used is closed.
_OPEN_MAPS = 128


@dataclass(frozen=True, eq=False)
class MappedArray:
    """A flat array inside a file, which is opened when it is read."""

    path: Path
    dtype: np.dtype
    length: int
    offset: int = 0
    fortran_shape: tuple[int, ...] | None = None  # of an array that is stored column by column

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, key: Any) -> Any:
        if self.fortran_shape:
            return _mapped(self).reshape(self.fortran_shape, order="F").flat[key]
        return _mapped(self)[key]

    def sample(self, windows: int = 8) -> np.ndarray:
        """Evenly spread runs of values, the first and last among them. All of a small array."""
        if self.length <= windows * _WINDOW:
            return self[:]
        starts = ((self.length - _WINDOW) * window // (windows - 1) for window in range(windows))
        return np.concatenate([self[start : start + _WINDOW] for start in starts])


@functools.lru_cache(maxsize=_OPEN_MAPS)
def _mapped(array: MappedArray) -> np.ndarray:
    if not array.length:
        return np.empty(0, array.dtype)
    try:
        with array.path.open("rb") as file:
            memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        if hasattr(mmap, "MADV_RANDOM"):  # rows are shuffled, so whatever is read ahead is wasted
            memory.madvise(mmap.MADV_RANDOM)
        return np.frombuffer(memory, array.dtype, array.length, array.offset)
    except (OSError, ValueError) as error:
        raise UserError(
            f"{array.path} cannot be read: {error}. Keep the data in place and unchanged during a run."
        ) from None


class Ends(Protocol):
    """The exclusive end of each document, in tokens."""

    def __len__(self) -> int: ...
    def __getitem__(self, index: Any, /) -> Any: ...


@dataclass(frozen=True, eq=False)
class Shard:
    """Token ids: `len(shard)`, and `shard[start:stop]` as a NumPy array."""

    ids: MappedArray
    format: str
    ends: Ends | None = None
    opening_id: int | None = None  # stands before each document, in formats that have no index
    scored: MappedArray | None = None  # one byte a token; 0 keeps it out of the loss
    answers: MappedArray | None = None  # of chat: where each record's first answer starts and its last ends

    @property
    def path(self) -> Path:
        return self.ids.path

    @property
    def dtype(self) -> np.dtype:
        return self.ids.dtype.newbyteorder("=")

    def __len__(self) -> int:
        return self.ids.length

    def __getitem__(self, key: Any) -> Any:
        return self.ids[key].astype(self.dtype, copy=False)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self[:], dtype) if copy else np.asarray(self[:], dtype)

    def document_starts(self, start: int, stop: int) -> Iterable[int]:
        """Where the index says that a document begins, within [start, stop)."""
        if self.ends is None:
            return
        if start == 0:
            yield 0
        for document in range(bisect.bisect_left(self.ends, start), len(self.ends)):
            if (end := int(self.ends[document])) >= stop:
                return
            yield end

    def check(self, ids: np.ndarray, vocab_size: int | None) -> None:
        """Refuse `ids`, read from this shard, unless all of them are in the vocabulary."""
        if ids.dtype.kind == "i" and ids.min(initial=0) < 0:
            raise UserError(
                f"{self.path} holds the negative id {ids.min()}. Name a file of token ids, not one of labels."
            )
        if vocab_size is not None and int(ids.max(initial=0)) >= vocab_size:
            width = f", and data.dtype if its ids are not {self.dtype}" if self.format == "headerless" else ""
            raise UserError(
                f"{self.path} holds the id {ids.max()}, beyond the vocabulary of {vocab_size:,}. "
                f"Set data.tokenizer or data.vocab_size to what the file was made with{width}."
            )
