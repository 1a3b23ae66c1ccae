"""Opens a user's file: decompressed, and decoded if it is text."""

import bz2
import codecs
import gzip
import io
import json
import lzma
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TextIO

from backports import zstd

from mdlm.errors import UserError

_BLOCK = 2**18  # characters
_ZEROED_SECTOR = "\0" * 512
_COMPRESSION_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
_open_zstd = partial(zstd.open, options={zstd.DecompressionParameter.window_log_max: 31})  # `zstd --long=31`
_DECOMPRESSORS: dict[bytes, Callable[..., Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\xfd7zXZ": lzma.open,
    b"\x28\xb5\x2f\xfd": _open_zstd,
    b"\x50\x2a\x4d\x18": _open_zstd,  # the skippable frame with which pzstd starts
    **{b"BZh%d1AY&SY" % level: bz2.open for level in range(1, 10)},
}


def content_suffix(path: Path | str) -> str:
    """Return .jsonl for Part.JSONL.gz."""
    path = Path(path)
    return (path.with_suffix("") if path.suffix.lower() in _COMPRESSION_SUFFIXES else path).suffix.lower()


def first_bytes(path: Path) -> bytes:
    """Return the start of a file. Refuse one that is missing, or is a Git LFS pointer."""
    try:
        with path.open("rb") as file:
            head = file.read(1024)
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}. Check the path.") from None
    if head.startswith(b"version https://git-lfs"):
        raise UserError(f"{path} is a Git LFS pointer, not the data. Run `git lfs pull` in its repository.")
    return head


def is_binary(path: Path) -> bool:
    """Say whether a file holds control bytes, and is neither compressed nor marked as UTF-16."""
    head = first_bytes(path)
    is_marked = head.startswith((*_DECOMPRESSORS, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return not is_marked and any(byte < ord("\a") for byte in head)


@contextmanager
def open_bytes(path: Path) -> Iterator[Any]:
    head = first_bytes(path)
    opener = next((opener for magic, opener in _DECOMPRESSORS.items() if head.startswith(magic)), open)
    try:
        with opener(path, "rb") as file:
            yield file
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
        raise UserError(f"{path} is truncated or damaged: {error}. Copy or download it again.") from None


@contextmanager
def open_text(path: Path, newline: str | None = None) -> Iterator[TextIO]:
    """Open a file of UTF-8, UTF-16 or UTF-32."""
    with open_bytes(path) as file:
        try:
            yield io.TextIOWrapper(file, json.detect_encoding(file.peek(4)), newline=newline)
        except UnicodeDecodeError as error:
            near = error.object[max(0, error.start - 30) : error.end]
            raise UserError(
                f"{path} is not valid {error.encoding.upper()}, at the end of {near!r}. Save it as UTF-8 (in a "
                "spreadsheet, CSV UTF-8), as with: iconv -f ITS_ENCODING -t UTF-8"
            ) from None


def text_blocks(path: Path) -> Iterator[str]:
    """Yield the text with Unix line ends, in blocks that end with a line unless that is very long."""
    with open_text(path) as file:
        while block := file.read(_BLOCK) + file.readline(_BLOCK):
            if _ZEROED_SECTOR in block:
                raise UserError(f"{path} is damaged: a part of it holds only zero bytes. Copy it again.")
            yield block


def read_text(path: Path) -> str:
    return "".join(text_blocks(path))
