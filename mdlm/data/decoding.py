"""From a file as it was saved to plain text: decompressed, decoded, and with Unix line ends."""

import bz2
import codecs
import gzip
import io
import itertools
import lzma
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import zstandard

from mdlm.errors import UserError

Advance = Callable[[int], None]  # is told of the bytes read from disk

_BLOCK = 2**18
_DECOMPRESSORS: dict[bytes, Callable[[BinaryIO], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\xfd7zXZ": lzma.open,
    **{b"BZh%d1AY&SY" % level: bz2.open for level in range(1, 10)},
}
_ZSTD = (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")  # a frame; the skippable one with which pzstd starts
# UTF-32's marks begin with UTF-16's, so they come first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def first_bytes(path: Path) -> bytes:
    """The start of a file, unless it is missing or only stands in for the real one."""
    try:
        with path.open("rb") as file:
            head = file.read(1024)
    except OSError as error:
        raise UserError(
            f"{path} cannot be read: {error.strerror}. Check the path and its permissions."
        ) from None
    if head.startswith(b"version https://git-lfs"):
        raise UserError(f"{path} is a Git LFS pointer, not the data. Run `git lfs pull` in its repository.")
    if head.startswith(b"/annex/objects/"):
        raise UserError(
            f"{path} is a git-annex pointer, not the data. Run `git annex get` in its repository."
        )
    return head


def byte_blocks(path: Path, advance: Advance | None = None) -> Iterator[bytes]:
    head = first_bytes(path)
    try:
        with path.open("rb") as file:
            opener = next(
                (opener for magic, opener in _DECOMPRESSORS.items() if head.startswith(magic)), None
            )
            stream = opener(file) if opener else file
            done = 0
            for block in _zstd(file) if head.startswith(_ZSTD) else iter(lambda: stream.read(_BLOCK), b""):
                if advance:
                    advance(file.tell() - done)
                    done = file.tell()
                yield block
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zstandard.ZstdError) as error:
        raise UserError(f"{path} is truncated or damaged: {error}. Copy or download it again.") from None


def text_blocks(path: Path, advance: Advance | None = None) -> Iterator[str]:
    blocks = byte_blocks(path, advance)
    first = next(blocks, b"")
    encoding = _encoding(first)
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)
    line = 1
    for block in itertools.chain([first], blocks, [b""]):
        try:
            text = decoder.decode(block, final=not block)
        except UnicodeDecodeError as error:
            line += error.object[: error.start].count(b"\n")
            raise UserError(
                f"{path}, line {line}: the byte 0x{error.object[error.start]:02X} is not valid "
                f"{error.encoding.upper()}. Save the text as UTF-8, as with: iconv -f CP1252 -t UTF-8"
            ) from None
        if "\0" in text and not text.strip("\0"):
            raise UserError(f"{path}, line {line}: there are only zero bytes from here. Copy the file again.")
        line += text.count("\n")
        if text:
            yield text


def is_binary(head: bytes) -> bool:
    """Whether a file of no known suffix that starts so is anything but text, plain or compressed."""
    if head.startswith((*_DECOMPRESSORS, *_ZSTD, *_MARKS)):
        return False
    try:
        return "\0" in codecs.getincrementaldecoder("utf-8")().decode(head)
    except UnicodeDecodeError:
        return bool(head.translate(None, bytes([9, 10, 12, 13, *range(32, 256)])))


def _encoding(start: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if start.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows by the zero byte in every space, digit and Latin letter.
    even, odd = start[0:4096:2].count(0), start[1:4096:2].count(0)
    if max(even, odd) > max(10 * min(even, odd), len(start[:4096]) // 50):
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8-sig"


def _zstd(file: BinaryIO) -> Iterator[bytes]:
    """Frame by frame, because zstandard's own reader takes a truncated file for a whole one."""
    decompressor = zstandard.ZstdDecompressor(max_window_size=2**31)
    frame = decompressor.decompressobj()
    while data := (frame.unused_data or file.read(2**13)):
        if frame.eof:
            frame = decompressor.decompressobj()
        if block := frame.decompress(data):
            yield block
    if not frame.eof:
        raise EOFError("it ends inside a compressed frame")
