"""Files of token ids, checked as they are read.

They are read with `pread` and not mapped, because a map of a file that shrinks kills the process with SIGBUS.
"""

import bisect
import functools
import itertools
import os
import weakref
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mdlm.errors import UserError
from mdlm.vocabulary import Vocabulary

CHECKSUM_BLOCK = 4096  # bytes: a page, so that checking reads nothing more from the disk
_SAMPLE_WINDOW = 4096  # values


@dataclass(eq=False)
class FileArray:
    """A flat array inside a file."""

    path: Path
    dtype: np.dtype
    length: int
    offset: int = 0
    checksums: "FileArray | None" = None  # the CRC-32 of each block, XORed with the seal
    seal: int | None = None  # of the shard, so that no other passes. Without one, the file's time is watched.

    def __post_init__(self) -> None:
        self._status = self.path.stat()

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, int | np.integer):
            index = range(self.length)[key]
            return self._values(index, index + 1)[0]
        if isinstance(key, slice) and (key.step or 1) > 0:
            start, stop, step = key.indices(self.length)
            return self._values(start, max(start, stop))[::step]
        return self[:][key]

    def sample(self, windows: int = 8) -> np.ndarray:
        """Return evenly spread runs of values, the first and last among them, or all of a small array."""
        if self.length <= windows * _SAMPLE_WINDOW:
            return self[:]
        starts = ((self.length - _SAMPLE_WINDOW) * window // (windows - 1) for window in range(windows))
        return np.concatenate([self[start : start + _SAMPLE_WINDOW] for start in starts])

    def _values(self, start: int, stop: int) -> np.ndarray:
        first = self.offset + start * self.dtype.itemsize
        end = self.offset + stop * self.dtype.itemsize
        if self.checksums is None or self.seal is None:
            return np.frombuffer(self._read(first, end), self.dtype)
        block, within = divmod(first, CHECKSUM_BLOCK)
        block_end = min(end + -end % CHECKSUM_BLOCK, self._status.st_size)
        content = memoryview(self._read(first - within, block_end))
        blocks = (content[at : at + CHECKSUM_BLOCK] for at in range(0, len(content), CHECKSUM_BLOCK))
        found = [zlib.crc32(each) ^ self.seal for each in blocks]
        if found != self.checksums[block : block + len(found)].tolist():
            raise UserError(
                f"{self.path} is damaged: near byte {first:,} it differs from what was written. Copy it again, "
                f"or delete {self.checksums.path.with_suffix('')} and repeat the command that made it."
            )
        return np.frombuffer(content, self.dtype, stop - start, within)

    def _read(self, start: int, stop: int) -> bytes:
        try:
            file = _opened(self)
            starts = range(start, stop, 2**30)  # one call gives at most 2 GB
            content = b"".join([os.pread(file.descriptor, min(stop - at, 2**30), at) for at in starts])
            is_rewritten = os.fstat(file.descriptor).st_mtime_ns != self._status.st_mtime_ns
            if len(content) < stop - start or (is_rewritten and self.seal is None):
                raise OSError("it has been truncated or overwritten since it was opened")
        except OSError as error:
            raise UserError(f"{self.path} cannot be read: {error}. Leave it as it is during a run.") from None
        return content


class _OpenFile:
    """Closes when the cache has dropped it and no thread reads it any more."""

    def __init__(self, array: FileArray) -> None:
        self.descriptor = os.open(array.path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)
        if hasattr(os, "posix_fadvise"):  # sequences are shuffled, so whatever is read ahead is wasted
            os.posix_fadvise(self.descriptor, 0, 0, os.POSIX_FADV_RANDOM)


_opened = functools.lru_cache(maxsize=128)(_OpenFile)  # macOS lets a process open 256 files


@dataclass(frozen=True, eq=False)
class Shard:
    """Token ids: `len(shard)`, and `shard[start:stop]` as a NumPy array."""

    path: Path
    ids: FileArray
    format: str
    ends: Any = ()  # a sequence: the exclusive end of each document, in formats that have an index
    opening_id: int | None = None  # stands before each document, in llm.c's format
    loss_mask: FileArray | None = None  # one byte a token
    answers: FileArray | None = None  # of chat: where each example's answer starts and ends
    tokenizer_name: str | None = None  # as its metadata gives it

    @property
    def dtype(self) -> np.dtype:
        return self.ids.dtype.newbyteorder("=")

    def __len__(self) -> int:
        return self.ids.length

    def __getitem__(self, key: Any) -> Any:
        return self.ids[key].astype(self.dtype, copy=False)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self[:], dtype)

    def document_starts(self, start: int, stop: int) -> list[int]:
        """Return where the index says that a document begins, within [start, stop)."""
        first = bisect.bisect_left(self.ends, start)
        ends = self.ends[first : first + 256]  # enough for most sequences, which spares a second search
        if len(ends) and ends[-1] < stop:
            ends = self.ends[first : bisect.bisect_left(self.ends, stop, first)]
        starts = list(map(int, ends[: bisect.bisect_left(ends, stop)]))
        return [0, *starts] if start == 0 and len(self.ends) else starts

    def check(self, ids: np.ndarray, vocab_size: int | None) -> None:
        """Refuse `ids`, read from this shard, unless all of them are in the vocabulary."""
        if ids.dtype.kind == "i" and ids.min(initial=0) < 0:
            raise UserError(f"{self.path} holds the negative id {ids.min()}. Name token ids, not labels.")
        if vocab_size is not None and int(ids.max(initial=0)) >= vocab_size:
            width = f", and data.dtype if its ids are not {self.dtype}" if self.format == "headerless" else ""
            raise UserError(
                f"{self.path} holds the id {ids.max()}, beyond the vocabulary of {vocab_size:,}. "
                f"Set data.tokenizer or data.vocab_size to what the file was made with{width}."
            )


class ConcatenatedShards:
    def __init__(self, shards: Sequence[Shard], vocabulary: Vocabulary) -> None:
        self.shards = shards
        self.vocabulary = vocabulary
        self.starts = [0, *itertools.accumulate(map(len, shards))]

    def __len__(self) -> int:
        return self.starts[-1]

    def read(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the ids in [start, stop) and their loss mask. The mask id has no logit, so it is never scored."""
        tokens = np.empty(stop - start, np.int64)
        loss_mask = np.ones(stop - start, bool)
        for shard, own, at in self._parts(start, stop):
            shard.check(ids := shard.ids[own], self.vocabulary.size)
            tokens[at : at + len(ids)] = ids
            if shard.loss_mask is not None:
                loss_mask[at : at + len(ids)] = shard.loss_mask[own]
        if self.vocabulary.mask_is_token:
            loss_mask &= tokens != self.vocabulary.mask_id
        return tokens, loss_mask

    def document_starts(self, start: int, stop: int) -> Iterator[int]:
        """Yield where the shards' indices begin a document in [start, stop), counted from `start`."""
        for shard, own, at in self._parts(start, stop):
            yield from (at + place - own.start for place in shard.document_starts(own.start, own.stop))

    def _parts(self, start: int, stop: int) -> Iterator[tuple[Shard, slice, int]]:
        """Yield each shard that [start, stop) touches, its slice, and that slice's offset from `start`."""
        position = start
        while position < stop:
            number = bisect.bisect_right(self.starts, position) - 1
            origin = self.starts[number]
            end = min(stop, self.starts[number + 1])
            yield self.shards[number], slice(position - origin, end - origin), position - start
            position = end
