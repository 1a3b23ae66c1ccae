"""Tells the formats of token shards apart by their content, and refuses a damaged file."""

import csv
import math
import re
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mdlm.data.cache import cache_path, cached_file, stamp
from mdlm.data.decoding import first_bytes, open_bytes
from mdlm.data.shard import CHECKSUM_BLOCK, FileArray, Shard
from mdlm.errors import UserError

SHARD_SUFFIXES = (".bin", ".npy", ".ds")
DATATROVE_SIDECARS = (".ds.index", ".ds.metadata", ".ds.loss", ".ds.answers", ".ds.checksums")
_U8, _U16, _U32, _I32, _I64 = map(np.dtype, ("u1", "<u2", "<u4", "<i4", "<i8"))
# By magic number: the version, the type of the ids, and the token that opens a document.
_LLMC = {20240520: (1, _U16, 50256), 20240801: (7, _U32, 128000)}
_MEGATRON_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_NOT_TOKENS = {
    "compressed": (b"\x1f\x8b\x08", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"BZh91AY"),
    "a zip archive or a pickle, such as torch.save writes": (b"PK\x03\x04", b"\x80\x04\x95", b"\x80\x05\x95"),
    "a Parquet file or a Megatron index": (b"PAR1", b"MMIDIDX"),
    "an llm.c model, tokenizer or evaluation file": tuple(
        struct.pack("<i", magic) for magic in (20240326, 20240327, 20240328, 20240522)
    ),
}


def open_shard(path: str | Path, vocab_size: int | None = None, dtype: str | None = None) -> Shard:
    """Open a file of token ids, and check a sample of them. `dtype` is that of a headerless file."""
    path = Path(path)
    if not (head := first_bytes(path)):
        raise _damaged(path, "it is empty")
    beside = {file.name[len(path.stem) :].lower(): file for file in sidecars(path) if file.exists()}
    if head.startswith(b"\x93NUMPY"):
        shard = _numpy(path)
    elif ".idx" in beside and path != beside[".idx"]:
        shard = _megatron(path, beside[".idx"])
    elif int.from_bytes(head[:4], "little") in _LLMC:
        shard = _llmc(path, head)
    elif path.suffix.lower() == ".ds" and beside.keys() & {".ds.index", ".ds.metadata"}:
        shard = _datatrove(path, beside)
    elif path.suffix.lower() == ".npy" and ".csv.gz" in beside:
        shard = _olmo(path, beside[".csv.gz"])
    else:
        kind = np.dtype(dtype).newbyteorder("<") if dtype else _guess_dtype(path, head, vocab_size)
        shard = Shard(path, _whole(path, kind), "headerless")
    shard.check(shard.ids.sample(), vocab_size)
    return shard


def sidecars(path: Path) -> list[Path]:
    """Return the files that may belong to a shard."""
    suffixes = (".idx", ".csv.gz", *DATATROVE_SIDECARS)
    return [path.with_suffix(suffix.upper() if path.suffix.isupper() else suffix) for suffix in suffixes]


def _numpy(path: Path) -> Shard:
    with path.open("rb") as file:
        try:
            old = np.lib.format.read_magic(file) == (1, 0)
            read_header = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
            shape, is_fortran, dtype = read_header(file)
        except Exception:  # NumPy lets its parsers' errors through
            raise _damaged(path, "its NumPy header cannot be read") from None
        start = file.tell()
    if dtype.kind not in "iu":
        raise UserError(f"{path} holds {dtype} values, not token ids. Save it with an integer dtype.")
    _expect_size(path, start + math.prod(shape) * dtype.itemsize, "its header")
    if is_fortran:  # a sequence's tokens lie all over such a file, so a copy in C order is read
        copy = cached_file(cache_path("arrays", stamp(path), "ids"), lambda: np.load(path).tobytes())
        return Shard(path, _whole(copy, dtype), "NumPy")
    return Shard(path, FileArray(path, dtype, math.prod(shape), start), "NumPy")


def _llmc(path: Path, head: bytes) -> Shard:
    magic, version, tokens = struct.unpack_from("<iiI", head.ljust(12))
    known, dtype, opening_id = _LLMC[magic]
    _expect_size(path, 1024 + tokens * dtype.itemsize, "its header")
    if version != known:
        raise UserError(f"{path} is an llm.c file of version {version}. Write it again as version {known}.")
    return Shard(path, FileArray(path, dtype, tokens, 1024), "llm.c", opening_id=opening_id)


@dataclass(frozen=True)
class _MegatronEnds:
    """The ends of documents, looked up as they are needed, since an index can be large."""

    first_sequences: FileArray  # of each document, and one more
    offsets: FileArray  # of each sequence, in bytes
    ids: FileArray

    def __len__(self) -> int:
        return max(0, len(self.first_sequences) - 1)

    def __getitem__(self, key: int | slice) -> Any:
        if not isinstance(key, slice):
            return int(self[key : key + 1][0])
        start, stop, _ = key.indices(len(self))
        if not len(sequences := self.first_sequences[start + 1 : stop + 1]):
            return sequences
        starts = self.offsets[sequences[0] : sequences[-1] + 1] // self.ids.dtype.itemsize
        return np.append(starts, len(self.ids))[np.minimum(sequences - sequences[0], len(starts))]


def _megatron(path: Path, index: Path) -> Shard:
    head = first_bytes(index).ljust(34)
    version, code, sequences, documents = struct.unpack_from("<QBQQ", head, 9)
    if not head.startswith(b"MMIDIDX") or version != 1 or code not in _MEGATRON_TYPES:
        raise UserError(f"{index} is not a Megatron index of integer ids. Write it with --dataset-impl mmap.")
    expected = 34 + 12 * sequences + 8 * documents
    if index.stat().st_size != expected + sequences:  # multimodal sets add a byte a sequence
        _expect_size(index, expected, "its header")
    dtype = np.dtype(_MEGATRON_TYPES[code])
    lengths = FileArray(index, _I32, sequences, 34)
    offsets = FileArray(index, _I64, sequences, 34 + 4 * sequences)
    _expect_size(path, sequences and int(offsets[-1]) + int(lengths[-1]) * dtype.itemsize, index.name)
    ids = _whole(path, dtype)
    first_sequences = FileArray(index, _I64, documents, 34 + 12 * sequences)
    return Shard(path, ids, "Megatron", _MegatronEnds(first_sequences, offsets, ids))


def _datatrove(path: Path, beside: dict[str, Path]) -> Shard:
    ends = _document_ends(beside[".ds.index"], beside[".ds.index"]) if ".ds.index" in beside else None
    name = loss_mask = answers = None
    if metadata := beside.get(".ds.metadata"):
        text = first_bytes(metadata).decode(errors="replace")
        if not (fields := re.match(r"(?:(.*)\|)?([24])\s+(\d+)", text)):
            raise _damaged(metadata, "it does not give a width of 2 or 4 and a number of tokens")
        name = fields[1]
        _expect_size(path, int(fields[2]) * int(fields[3]), metadata.name)
        ids = _whole(path, np.dtype(f"<u{fields[2]}"))
        if ends and ends[-1] != len(ids):
            raise _damaged(ends.path, f"it ends at token {ends[-1]:,} of {len(ids):,}")
    elif ends:
        ids = _sized_by_index(path, ends)
    if file := beside.get(".ds.loss"):
        _expect_size(file, len(ids), path.name)
        loss_mask = _whole(file, _U8)
    if file := beside.get(".ds.answers"):
        if ends is None or loss_mask is None:
            raise _damaged(path, "its .ds.index or .ds.loss is missing")
        _expect_size(file, 8 * len(ends), "the index")
        answers = _whole(file, _U32)
    if file := beside.get(".ds.checksums"):
        _attach_checksums(file, list(filter(None, [ids, ends, loss_mask, answers])))
    return Shard(path, ids, "datatrove", ends or (), None, loss_mask, answers, name)


def _attach_checksums(file: Path, arrays: list[FileArray]) -> None:
    """Read a file that holds the seal, and then the block checksums of each array in turn."""
    counts = [math.ceil(len(array) * array.dtype.itemsize / CHECKSUM_BLOCK) for array in arrays]
    _expect_size(file, 4 * (1 + sum(counts)), "its shard")
    seal = int(_whole(file, _U32)[0])
    for number, array in enumerate(arrays):
        array.checksums = FileArray(file, _U32, counts[number], 4 * (1 + sum(counts[:number])), seal=seal)
        array.seal = seal


def _olmo(path: Path, index: Path) -> Shard:
    def parse() -> bytes:
        with open_bytes(index) as file:
            rows = csv.reader(line.decode(errors="replace") for line in file)
            try:
                return np.fromiter((int(row[1]) for row in rows if row), _I64).tobytes()
            except (csv.Error, ValueError, IndexError, OverflowError) as error:
                raise _damaged(index, f"it is not a list of documents ({error})") from None

    ends = _document_ends(cached_file(cache_path("arrays", stamp(index), "ends"), parse), index)
    return Shard(path, _sized_by_index(path, ends), "OLMo", ends)


def _document_ends(path: Path, index: Path) -> FileArray:
    ends = _whole(path, _I64)
    if not len(ends) or np.any(np.diff(ends.sample(), prepend=0) < 0):
        raise _damaged(index, "its entries are missing or out of order")
    return ends


def _sized_by_index(path: Path, ends: FileArray) -> FileArray:
    size = path.stat().st_size
    tokens = int(ends[-1])
    if size == 4 * tokens:
        return _whole(path, _U32)
    if size != 2 * tokens:
        raise _damaged(path, f"it has {size:,} bytes, and its index lists {tokens:,} tokens of 2 or 4 bytes")
    words = FileArray(path, _U32, size // 4).sample()
    # Ids above 15 at even places and none at odd ones are the two halves of 4-byte ids.
    if len(words) >= 16 and words.max() < 2**20 and np.mean(words & 0xFFFF >= 16) > 0.5:
        raise _damaged(path, "it has 4-byte tokens, and only half as many as its index lists")
    return _whole(path, _U16)


def _guess_dtype(path: Path, head: bytes, vocab_size: int | None) -> np.dtype:
    for what, magics in _NOT_TOKENS.items():
        if head.startswith(magics):
            raise UserError(f"{path} is {what}. Name an uncompressed file of token ids instead.")
    size = path.stat().st_size
    words = FileArray(path, _U32, size // 4).sample()
    if len(head) >= 256 and not words.tobytes().translate(None, bytes([9, 10, 13, *range(32, 127)])):
        raise UserError(f"{path} holds text, not token ids. Rename it to .txt or .jsonl, or set data.dtype.")
    if not words.any():
        return _U32 if (vocab_size or 0) > 2**16 else _U16
    if words.max() >= 2**20:  # no vocabulary is that large, so these are pairs of two-byte ids
        return _U16
    if size % 4:
        raise _damaged(path, "its ids look 4 bytes wide (else set data.dtype), and the last is cut")
    may_be_wider = size % 8 == 0 and len(words) >= 16
    return _I64 if may_be_wider and not _whole(path, _I64).sample().view(_U32)[1::2].any() else _U32


def _whole(path: Path, dtype: np.dtype) -> FileArray:
    first_bytes(path)
    length, rest = divmod(path.stat().st_size, dtype.itemsize)
    if rest:
        raise _damaged(path, f"its size is not a multiple of {dtype.itemsize} bytes")
    return FileArray(path, dtype, length)


def _expect_size(path: Path, expected: int, witness: str) -> None:
    if (size := path.stat().st_size) != expected:
        raise _damaged(path, f"it has {size:,} bytes, where {witness} calls for {expected:,}")


def _damaged(path: Path, cause: str) -> UserError:
    return UserError(f"{path} is truncated or damaged: {cause}. Copy, download or prepare it again.")
