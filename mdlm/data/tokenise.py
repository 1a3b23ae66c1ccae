"""Turns files of text or chat into shards: on all cores, in bounded memory, and resumably."""

import hashlib
import itertools
import logging
import os
import zlib
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mdlm.core.outputs import sync
from mdlm.data.cache import cache_path, content_digest, digest, progress, writing_to
from mdlm.data.decoding import content_suffix
from mdlm.data.documents import Kind, Reader, Tokens
from mdlm.data.formats import open_shard
from mdlm.data.manifest import TOKENIZER_FOLDER, Manifest, ShardEntry
from mdlm.data.selection import DataFile
from mdlm.data.shard import CHECKSUM_BLOCK
from mdlm.data.template import CHAT_VERSION
from mdlm.data.tokenizer import Tokenizer
from mdlm.errors import UserError

log = logging.getLogger(__name__)

SHARD_TOKENS = 100_000_000
_CACHE_VERSION = 3  # raise it when the same input would give other shards
_BATCH_CHARACTERS = 2**18 * min(os.cpu_count() or 1, 64)


class _Item(NamedTuple):
    file: int
    number: int  # within the file, from 1
    content: Any  # what the reader yielded, and later its Tokens. None stands for an empty record.


def cached_shards(files: Sequence[DataFile], tokenizer: Tokenizer, reader: Reader) -> list[DataFile]:
    """Return the shards in the cache that hold these files' tokens, whatever the files are called."""
    inputs = [replace(file, source="shards", name=content_suffix(file.path)) for file in files]
    stamps = [content_digest(file.path) for file in files]
    suffixes = [file.name for file in inputs]
    key = digest(_CACHE_VERSION, tokenizer.fingerprint, reader.identity, suffixes, stamps)
    with writing_to(folder := cache_path("tokens", key)):
        entries = write_shards(inputs, stamps, folder, tokenizer, reader, SHARD_TOKENS).shards
    return [DataFile(folder / entry.path, entry.path, files[0].source, "shard", entry) for entry in entries]


def write_shards(
    files: list[DataFile], stamps: list[str], folder: Path, tokenizer: Tokenizer, reader: Reader, size: int
) -> Manifest:
    """Write what `folder` lacks, in shards of `size` tokens. A file's stamp changes with its content."""
    names = [(file.source, file.name) for file in files]
    chat_rules = [CHAT_VERSION] if any(file.holds_chat for file in files) else []
    manifest = Manifest(
        data_version=reader.version,
        tokenizer=tokenizer.name,
        vocab_size=tokenizer.vocab_size,
        dtype="uint16" if tokenizer.vocab_size <= 2**16 else "uint32",
        settings=digest(tokenizer.fingerprint, reader.identity, size, names, *chat_rules),
    )
    inputs = list(itertools.accumulate(stamps, digest, initial=""))[1:]
    if (earlier := Manifest.read(folder)) and earlier.shards:
        manifest.shards = _reusable_shards(earlier, manifest.settings, inputs, folder)
        if earlier.complete and earlier.shards == manifest.shards:
            return earlier
    manifest.write(folder)
    tokenizer.save(folder / TOKENIZER_FOLDER)

    done = max(((entry.file, entry.items) for entry in manifest.shards), default=(0, 0))
    items = _encoded(_batches(files, done, tokenizer, reader), tokenizer)
    groups = [(file.source, file.holds_chat) for file in files]
    for (source, chat), group in itertools.groupby(items, lambda item: groups[item.file]):
        while first := next(group, None):
            name = f"{source}/{len(manifest.shards):05}.ds"
            entry = ShardEntry(path=name, chat=chat, chat_version=CHAT_VERSION)
            with closing(ShardWriter(folder, entry, manifest.dtype)) as writer:
                for item in itertools.chain([first], group):
                    writer.add(item.content)
                    if entry.tokens >= size:
                        log.info(f"Writing {entry.path}, from file {item.file + 1:,} of {len(files):,}")
                        break
                if entry.tokens:
                    writer.finish(tokenizer.name)
                    position = {"file": item.file, "items": item.number, "inputs": inputs[item.file]}
                    manifest.shards.append(entry.model_copy(update=position))
                    manifest.write(folder)
    if not manifest.shards:
        raise UserError(f"{files[0].path} has no text or answers to train on. Name other data.")
    manifest.complete = True
    manifest.write(folder)
    return manifest


def _reusable_shards(earlier: Manifest, settings: str, inputs: list[str], folder: Path) -> list[ShardEntry]:
    """Return the first shards that are whole and whose input has not changed, and delete the others."""
    is_stale = (entry.inputs != inputs[entry.file] for entry in earlier.shards)
    if earlier.settings != settings or (earlier.complete and any(is_stale)):
        raise UserError(
            f"{folder} already holds shards, made from other input or with other settings. "
            "Choose another output, or delete that folder."
        )

    def is_reusable(entry: ShardEntry) -> bool:
        try:
            return entry.inputs == inputs[entry.file] and entry.describes(open_shard(folder / entry.path))
        except UserError:
            return False

    kept = list(itertools.takewhile(is_reusable, earlier.shards))
    for path in (folder / entry.path for entry in earlier.shards[len(kept) :]):
        for file in list(path.parent.glob(f"{path.name}*")):
            file.unlink()
    if kept and not earlier.complete:
        log.info(f"Continuing after {kept[-1].path}")
    return kept


def _batches(
    files: Sequence[DataFile], done: tuple[int, int], tokenizer: Tokenizer, reader: Reader
) -> Iterator[tuple[Kind, list[_Item]]]:
    """Yield the items that follow the (file, number) `done`, in batches of one kind."""
    batch: list[_Item] = []
    characters = 0
    for index in progress(range(done[0], len(files)), "Tokenising", len(files) - done[0]):
        file = files[index]
        contents: Iterator[Any]
        if file.kind == "text":
            contents = reader.pieces(file.path)
        elif file.kind == "chat":
            contents = reader.chats(file.path, tokenizer.template)
        else:
            contents = reader.ids(file.path, tokenizer.vocab_size, file.holds_chat)
        for number, content in enumerate(contents, start=1):
            if (index, number) > done:
                batch.append(_Item(index, number, content))
                characters += 64 + len(getattr(content, "ids" if file.holds_ids else "text", ""))
            if characters >= _BATCH_CHARACTERS:
                yield file.kind, batch
                batch = []
                characters = 0
        if index + 1 == len(files) or files[index + 1].kind != file.kind:
            yield file.kind, batch
            batch = []


def _encoded(batches: Iterator[tuple[Kind, list[_Item]]], tokenizer: Tokenizer) -> Iterator[_Item]:
    """Encode two batches at a time while this thread reads and writes. The tokenizer spreads each over the cores."""

    def encode(kind: Kind, batch: list[_Item]) -> list[_Item]:
        tokens = _encode(kind, [item.content for item in batch if item.content], tokenizer)
        return [_Item(item.file, item.number, item.content and next(tokens)) for item in batch]

    pending: deque[Future[list[_Item]]] = deque()
    with ThreadPoolExecutor(2) as pool:
        for kind, batch in batches:
            pending.append(pool.submit(encode, kind, batch))
            if len(pending) > 2:
                yield from pending.popleft().result()
        while pending:
            yield from pending.popleft().result()


def _encode(kind: Kind, contents: list[Any], tokenizer: Tokenizer) -> Iterator[Tokens]:
    if kind == "chat":
        for example, (ids, loss_mask) in zip(contents, tokenizer.encode_chats(contents), strict=True):
            yield Tokens(ids, loss_mask, notes=example.notes)
    elif kind == "text":
        # Some SentencePiece tokenizers put a space before any text, and so before each piece of a document.
        adds_space = tokenizer.encode("a") + tokenizer.encode("b") == tokenizer.encode("a b")
        texts = [text.removeprefix(" ") if adds_space and not opens else text for text, opens, _ in contents]
        for piece, ids in zip(contents, tokenizer.encode_batch(texts), strict=True):
            start = tokenizer.start_ids if piece.opens else []
            end = [tokenizer.eos_id] if piece.closes and tokenizer.eos_id is not None else []
            ids = np.concatenate([start, ids, end], dtype=np.uint32, casting="unsafe")
            yield Tokens(ids, closes=piece.closes)
    else:
        yield from contents


class ShardWriter:
    """Writes a shard in datatrove's layout, and fills in its entry. Chat adds a loss mask and the answers' places."""

    def __init__(self, folder: Path, entry: ShardEntry, dtype: str) -> None:
        self.entry = entry
        self._path = path = folder / entry.path
        self._dtype = np.dtype(dtype).newbyteorder("<")
        self._hash = hashlib.sha256()
        self._indexed = 0
        self._checked = [".ds", ".ds.index", *([".ds.loss", ".ds.answers"] if entry.chat else [])]
        path.parent.mkdir(exist_ok=True)
        suffixes = [".ds.metadata", ".ds.checksums", *reversed(self._checked)]  # the shard appears last
        self._files = {each: path.with_name(f".{path.stem}{each}.part").open("w+b") for each in suffixes}

    def add(self, tokens: Tokens | None) -> None:
        for note in tokens.notes if tokens else ():
            self.entry.unheeded[note] = self.entry.unheeded.get(note, 0) + 1
        if tokens is None or (tokens.loss_mask is not None and not tokens.loss_mask.any()):
            self.entry.skipped += 1
            return
        self._write(".ds", tokens.ids.astype(self._dtype).tobytes())
        self.entry.tokens += len(tokens.ids)
        if self.entry.chat and tokens.loss_mask is not None:
            scored = np.flatnonzero(tokens.loss_mask)
            self._write(".ds.loss", tokens.loss_mask.tobytes())
            self._write(".ds.answers", np.array([scored[0], scored[-1] + 1], "<u4").tobytes())
        if tokens.closes:
            self.entry.documents += 1
            self._index()

    def finish(self, tokenizer_name: str) -> None:
        """Write the metadata and the checksums, and give the hidden files their names."""
        tokens = self.entry.tokens
        if self._indexed < tokens:  # a long document goes on in the next shard
            self._index()
        self.entry.digest = self._hash.hexdigest()[:24]
        self.entry.seal = seal = int(self.entry.digest[:8], 16)
        name = tokenizer_name[-200:].replace("\n", " ")
        self._write(".ds.metadata", f"{name}|{self._dtype.itemsize}\n{tokens}\n{tokens:.3g} T".encode())
        checksums = [seal]
        for file in (self._files[suffix] for suffix in self._checked):
            file.seek(0)
            while block := file.read(CHECKSUM_BLOCK):
                checksums.append(zlib.crc32(block) ^ seal)
        self._write(".ds.checksums", np.array(checksums, "<u4").tobytes())
        for suffix, file in self._files.items():
            file.flush()
            os.fsync(file.fileno())
            file.close()
            Path(file.name).replace(self._path.with_suffix(suffix))
        sync(self._path.parent)

    def close(self) -> None:
        """Delete the files, unless they are finished."""
        for file in self._files.values():
            Path(file.name).unlink(missing_ok=True)
            file.close()

    def _index(self) -> None:
        self._indexed = self.entry.tokens
        self._write(".ds.index", self._indexed.to_bytes(8, "little"))

    def _write(self, suffix: str, content: bytes) -> None:
        self._files[suffix].write(content)
        self._hash.update(content)
