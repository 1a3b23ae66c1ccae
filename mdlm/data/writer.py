"""Writes one shard in datatrove's layout. Chat adds its loss mask, and where each record's answers lie."""

import hashlib
import os
import zlib
from pathlib import Path

import numpy as np

from mdlm.core.outputs import sync
from mdlm.data.file_array import BLOCK

SUFFIXES = (".ds.index", ".ds.metadata", ".ds.loss", ".ds.answers", ".ds.checksums", ".ds")
_CHECKED = (".ds", ".ds.index", ".ds.loss", ".ds.answers")  # in the order of their checksums


class ShardWriter:
    """The files are hidden until `finish`."""

    def __init__(self, path: Path, dtype: str, chat: bool) -> None:
        self.path, self.chat = path, chat
        self.tokens = self.documents = 0
        self._dtype = np.dtype(dtype).newbyteorder("<")
        self.seal = self._indexed = 0
        self._hash = hashlib.sha256()
        path.parent.mkdir(exist_ok=True)
        suffixes = [suffix for suffix in SUFFIXES if chat or suffix not in (".ds.loss", ".ds.answers")]
        self._files = {
            suffix: path.with_name(f".{path.stem}{suffix}.part").open("w+b") for suffix in suffixes
        }

    def add(self, ids: np.ndarray) -> None:
        self._write(".ds", ids.astype(self._dtype).tobytes())
        self.tokens += len(ids)

    def add_chat(self, ids: np.ndarray, answer: np.ndarray) -> None:
        self.add(ids)
        self._write(".ds.loss", answer.tobytes())
        self._write(".ds.answers", (np.flatnonzero(answer)[[0, -1]] + [0, 1]).astype("<u4").tobytes())
        self.end_document()

    def end_document(self) -> None:
        self.documents += 1
        self._index()

    def finish(self, tokenizer_name: str) -> str:
        """Returns a digest of the content."""
        if self._indexed < self.tokens:  # a long document goes on in the next shard
            self._index()
        digest = self._hash.hexdigest()[:24]
        name = tokenizer_name[-200:].replace("\n", " ")
        self._write(
            ".ds.metadata", f"{name}|{self._dtype.itemsize}\n{self.tokens}\n{self.tokens:.3g} T".encode()
        )
        self._write_checksums(digest)
        for suffix, file in self._files.items():
            file.flush()
            os.fsync(file.fileno())
            file.close()
            Path(file.name).replace(self.path.with_suffix(suffix))
        sync(self.path.parent)
        return digest

    def discard(self) -> None:
        for file in self._files.values():
            Path(file.name).unlink(missing_ok=True)
            file.close()

    def _write_checksums(self, digest: str) -> None:
        checksums = [0]  # which leaves the seal itself in the first place
        for file in (self._files[suffix] for suffix in _CHECKED if suffix in self._files):
            file.seek(0)
            while block := file.read(BLOCK):
                checksums.append(zlib.crc32(block))
        self.seal = int(digest[:8], 16)
        self._write(".ds.checksums", (np.array(checksums, "<u4") ^ np.uint32(self.seal)).tobytes())

    def _index(self) -> None:
        self._indexed = self.tokens
        self._write(".ds.index", self.tokens.to_bytes(8, "little"))

    def _write(self, suffix: str, content: bytes) -> None:
        self._files[suffix].write(content)
        self._hash.update(content)
