"""Tells the formats of token shards apart by their content, and refuses a damaged file."""

import csv
import gzip
import math
import struct
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mdlm.core.outputs import write_whole
from mdlm.data.cache import MOVE_CACHE, cache_path, stamp, writing_to
from mdlm.data.decoding import first_bytes
from mdlm.data.file_array import BLOCK, BlockChecksums, FileArray
from mdlm.data.shard import Shard
from mdlm.errors import UserError

SHARD_SUFFIXES = (".bin", ".npy", ".ds")
_U8, _U16, _U32, _I32, _I64 = map(np.dtype, ("u1", "<u2", "<u4", "<i4", "<i8"))
# By magic number: the version, the type of the ids, and the token that opens a document.
_LLMC = {20240520: (1, _U16, 50256), 20240801: (7, _U32, 128000)}
_MEGATRON_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_NOT_TOKENS = {
    b"\x1f\x8b\x08": "compressed with gzip",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\xfd7zXZ": "compressed with xz",
    b"BZh91AY": "compressed with bzip2",
    b"PK\x03\x04": "a zip archive, such as torch.save and numpy.savez write",
    b"\x80\x04\x95": "a pickle",
    b"\x80\x05\x95": "a pickle",
    b"PAR1": "a Parquet file",
    b"MMIDIDX": "the index of a Megatron pair",
    struct.pack("<i", 20240522): "an llm.c evaluation file",
    **{struct.pack("<i", magic): "an llm.c model or tokenizer" for magic in (20240326, 20240327, 20240328)},
}


def open_shard(path: str | Path, vocab_size: int | None = None, dtype: str | None = None) -> Shard:
    """Open a file of token ids, and check a sample of them. `dtype` is that of a headerless file."""
    path = Path(path)
    head = first_bytes(path)
    size = path.stat().st_size
    if not size:
        raise _damaged(path, "it is empty")
    try:
        if head.startswith(b"\x93NUMPY"):
            shard = _numpy(path, size)
        elif path.suffix.lower() != ".idx" and (index := _beside(path, ".idx")):
            shard = _megatron(path, size, index)
        elif int.from_bytes(head[:4], "little") in _LLMC:
            shard = _llmc(path, size, head)
        elif _beside(path, ".ds.index") or _beside(path, ".ds.metadata"):
            shard = _datatrove(path, size)
        elif path.suffix.lower() == ".npy" and (index := _beside(path, ".csv.gz")):
            ends = _dolma_ends(index)
            shard = Shard(_sized_by_index(path, size, int(ends[-1])), "OLMo", ends)
        else:
            kind = np.dtype(dtype).newbyteorder("<") if dtype else _guess(path, size, head, vocab_size)
            shard = Shard(_whole(path, kind), "headerless")
    except OSError as error:
        raise UserError(
            f"{error.filename or path} cannot be read: {error.strerror}. Check the path."
        ) from None
    shard.check(shard.ids.sample(), vocab_size)
    return shard


def sidecars(path: Path) -> list[Path]:
    """The files that may belong to a shard."""
    suffixes = (".idx", ".csv.gz", ".ds.index", ".ds.metadata", ".ds.loss", ".ds.answers", ".ds.checksums")
    return [_sidecar(path, suffix) for suffix in suffixes]


def _sidecar(path: Path, suffix: str) -> Path:
    return path.with_suffix(suffix.upper() if path.suffix.isupper() else suffix)


def _beside(path: Path, suffix: str) -> Path | None:
    if suffix.startswith(".ds") and path.suffix.lower() != ".ds":
        return None
    return file if (file := _sidecar(path, suffix)).exists() else None


def _numpy(path: Path, size: int) -> Shard:
    with path.open("rb") as file:
        try:
            old = np.lib.format.read_magic(file) == (1, 0)
            read_header = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
            shape, fortran, dtype = read_header(file)
        except Exception:  # NumPy lets its parsers' errors through
            raise _damaged(path, "its NumPy header cannot be read") from None
        start = file.tell()
    if dtype.kind not in "iu":
        raise UserError(
            f"{path} holds {dtype} values, and token ids are integers. Save it with an integer dtype."
        )
    _expect_size(path, size, start + math.prod(shape) * dtype.itemsize, "its header")
    return Shard(FileArray(path, dtype, math.prod(shape), start, shape if fortran else None), "NumPy")


def _llmc(path: Path, size: int, head: bytes) -> Shard:
    if size < 1024:
        raise _damaged(path, "it ends inside its llm.c header")
    magic, version, tokens = struct.unpack_from("<iiI", head)
    known, dtype, opening_id = _LLMC[magic]
    if version != known:
        raise UserError(f"{path} is an llm.c file of version {version}. Write it again as version {known}.")
    _expect_size(path, size, 1024 + tokens * dtype.itemsize, "its header")
    return Shard(FileArray(path, dtype, tokens, 1024), "llm.c", opening_id=opening_id)


@dataclass(frozen=True)
class _MegatronEnds:
    first_sequences: FileArray  # of each document, and one more
    offsets: FileArray  # of each sequence, in bytes
    ids: FileArray

    def __len__(self) -> int:
        return max(0, len(self.first_sequences) - 1)

    def __getitem__(self, key: int | slice) -> Any:
        if not isinstance(key, slice):
            return int(self[key : key + 1][0])
        start, stop, _ = key.indices(len(self))
        sequences = self.first_sequences[start + 1 : stop + 1]
        if not len(sequences):
            return sequences
        starts = self.offsets[sequences[0] : sequences[-1] + 1] // self.ids.dtype.itemsize
        return np.append(starts, len(self.ids))[np.minimum(sequences - sequences[0], len(starts))]


def _megatron(path: Path, size: int, index: Path) -> Shard:
    head = first_bytes(index)
    if head.startswith(b"TNTIDX"):
        raise UserError(f"{index} has Megatron's old layout. Write the pair again with --dataset-impl mmap.")
    if not head.startswith(b"MMIDIDX") or len(head) < 34:
        raise _damaged(index, "it does not start as a Megatron index does")
    version, code, sequences, documents = struct.unpack_from("<QBQQ", head, 9)
    if version != 1 or code not in _MEGATRON_TYPES:
        raise UserError(
            f"{index} has version {version} and type code {code}. Only version 1 with integers is read."
        )
    expected = 34 + 12 * sequences + 8 * documents
    if index.stat().st_size != expected + sequences:  # multimodal sets add a byte a sequence
        _expect_size(index, index.stat().st_size, expected, "its header")
    dtype = np.dtype(_MEGATRON_TYPES[code])
    lengths = FileArray(index, _I32, sequences, 34)
    offsets = FileArray(index, _I64, sequences, 34 + 4 * sequences)
    _expect_size(path, size, sequences and int(offsets[-1]) + int(lengths[-1]) * dtype.itemsize, index.name)
    ids = _whole(path, dtype)
    return Shard(
        ids, "Megatron", _MegatronEnds(FileArray(index, _I64, documents, 34 + 12 * sequences), offsets, ids)
    )


def _datatrove(path: Path, size: int) -> Shard:
    ends = name = None
    if index := _beside(path, ".ds.index"):
        ends = _whole(index, _I64)
        if not len(ends) or np.any(np.diff(ends.sample(), prepend=0) < 0):
            raise _damaged(index, "its entries are missing or out of order")
    if metadata := _beside(path, ".ds.metadata"):
        try:
            first, second, *_ = first_bytes(metadata).splitlines()
            name, _, last_field = first.decode(errors="replace").rpartition("|")
            width, tokens = int(last_field), int(second)
            dtype = {2: _U16, 4: _U32}[width]
        except (ValueError, KeyError):
            raise _damaged(metadata, "it does not give a width of 2 or 4 and a number of tokens") from None
        _expect_size(path, size, width * tokens, metadata.name)
        if index and ends and ends[-1] != tokens:
            raise _damaged(index, f"it ends at token {ends[-1]:,} of {tokens:,}")
        ids = _whole(path, dtype)
    else:
        assert ends is not None
        ids = _sized_by_index(path, size, int(ends[-1]))
    scored = answers = None
    if file := _beside(path, ".ds.loss"):
        _expect_size(file, file.stat().st_size, len(ids), path.name)
        scored = _whole(file, _U8)
    if file := _beside(path, ".ds.answers"):
        if ends is None or scored is None:
            raise _damaged(path, "its .ds.index or .ds.loss is missing")
        _expect_size(file, file.stat().st_size, 2 * _U32.itemsize * len(ends), "the index")
        answers = _whole(file, _U32)
    if file := _beside(path, ".ds.checksums"):
        _attach_checksums(file, [array for array in (ids, ends, scored, answers) if array is not None])
    return Shard(ids, "datatrove", ends, scored=scored, answers=answers, tokenizer_name=name)


def _attach_checksums(file: Path, arrays: list[FileArray]) -> None:
    """The file holds the seal, and then the block checksums of each array in turn."""
    counts = [-(-len(array) * array.dtype.itemsize // BLOCK) for array in arrays]
    _expect_size(file, file.stat().st_size, _U32.itemsize * (1 + sum(counts)), "its shard")
    seal, offset = int(_whole(file, _U32)[0]), _U32.itemsize
    for array, count in zip(arrays, counts, strict=True):
        array.checksums = BlockChecksums(FileArray(file, _U32, count, offset, is_watched=False), seal)
        array.is_watched = False
        offset += count * _U32.itemsize


def _dolma_ends(index: Path) -> FileArray:
    """The index is compressed text, so it is read once and kept in a form that can be searched."""
    kept = cache_path("indices", f"{stamp(index)}.v1.ends")
    if not kept.exists():
        first_bytes(index)
        try:
            with gzip.open(index, "rt", encoding="utf-8", errors="replace", newline="") as file:
                ends = np.fromiter((int(row[1]) for row in csv.reader(file) if row), _I64)
        except (OSError, EOFError, zlib.error, csv.Error, ValueError, IndexError, OverflowError) as error:
            raise _damaged(index, f"it is not a list of documents ({error})") from None
        if not len(ends) or np.any(np.diff(ends, prepend=0) < 0):
            raise _damaged(index, "its entries are missing or out of order")
        with writing_to(kept.parent, MOVE_CACHE):
            write_whole(kept, ends.tobytes())
    return _whole(kept, _I64)


def _sized_by_index(path: Path, size: int, tokens: int) -> FileArray:
    if size not in (2 * tokens, 4 * tokens):
        raise _damaged(path, f"it has {size:,} bytes, and its index lists {tokens:,} tokens of 2 or 4 bytes")
    if size == 2 * tokens:
        words = _words(path, size)
        # Ids above 15 at even places and none at odd ones are the two halves of 4-byte ids.
        if len(words) >= 16 and _looks_wide(words) and np.mean(words & 0xFFFF >= 16) > 0.5:
            raise _damaged(path, "it has 4-byte tokens, and only half as many as its index lists")
    return _whole(path, _U16 if size == 2 * tokens else _U32)


def _guess(path: Path, size: int, head: bytes, vocab_size: int | None) -> np.dtype:
    for magic, what in _NOT_TOKENS.items():
        if head.startswith(magic):
            raise UserError(f"{path} is {what}. Name an uncompressed file of token ids instead.")
    words = _words(path, size)
    if len(head) >= 256 and not words.tobytes().translate(None, bytes([9, 10, 13, *range(32, 127)])):
        raise UserError(f"{path} holds text, not token ids. Rename it to .txt or .jsonl, or set data.dtype.")
    if not words.any():
        return _U32 if (vocab_size or 0) > 2**16 else _U16
    if not _looks_wide(words):
        return _U16
    if size % 4:
        raise _damaged(
            path, "its ids look 4 bytes wide (if they are not, set data.dtype), and the last is cut"
        )
    eight_bytes = (
        size % 8 == 0 and len(words) >= 16 and not _whole(path, _I64).sample().view(_U32)[1::2].any()
    )
    return _I64 if eight_bytes else _U32


def _words(path: Path, size: int) -> np.ndarray:
    return FileArray(path, _U32, size // 4).sample()


def _looks_wide(words: np.ndarray) -> bool:
    """No vocabulary has 2^20 ids. Two-byte ids pass this only if every second one is below 16."""
    return bool(words.max(initial=0) < 2**20)


def _whole(path: Path, dtype: np.dtype) -> FileArray:
    first_bytes(path)
    length, rest = divmod(path.stat().st_size, dtype.itemsize)
    if rest:
        raise _damaged(path, f"its size is not a multiple of {dtype.itemsize} bytes")
    return FileArray(path, dtype, length)


def _expect_size(path: Path, size: int, expected: int, witness: str) -> None:
    if size != expected:
        raise _damaged(path, f"it has {size:,} bytes, where {witness} calls for {expected:,}")


def _damaged(path: Path, cause: str) -> UserError:
    return UserError(f"{path} is truncated or damaged: {cause}. Copy, download or prepare it again.")
