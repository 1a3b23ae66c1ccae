"""From the files of one source to the source."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from mdlm.data.chat_source import ChatSource, records_of
from mdlm.data.discovery import Found
from mdlm.data.document_source import DocumentSource
from mdlm.data.documents import Reader
from mdlm.data.formats import open_shard
from mdlm.data.holding_out import FileSource
from mdlm.data.manifest import Written, counted, notes_on
from mdlm.data.packed_chat import PackedChat
from mdlm.data.prepared import Prepared, check_named_tokenizer
from mdlm.data.shard import Shard
from mdlm.data.tape import ConcatenatedShards, MaskCollisions
from mdlm.data.token_source import TokenSource
from mdlm.data.tokenising import cached
from mdlm.data.tokenizer import Tokenizer
from mdlm.errors import UserError
from mdlm.vocabulary import Vocabulary

_SAMPLED_WINDOWS = 4096  # shared by a source's shards: 16M tokens
_PARALLEL_OPENS = 8  # on a network mount, opening is mostly waiting


@dataclass(frozen=True)
class Assembled:
    source: FileSource
    contents: str
    identity: list[object]  # changes with the tokens, and not with where they lie


@dataclass
class Assembly:
    tokenizer: Tokenizer | None
    is_tokenizer_named: bool
    vocabulary: Vocabulary
    reader: Reader
    prepared: Prepared
    copies: dict[Path, Path]  # of staged shards
    dtype: str | None
    isolate_documents: bool
    answer_tail: int | None
    document_rows: bool
    random_shift: bool
    pack_conversations: bool
    vary_tail: bool
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._collisions = MaskCollisions(self.vocabulary.mask_id)

    def assemble(self, files: Sequence[Found]) -> Assembled:
        """`files` all hold chat, or none does."""
        chat = files[0].holds_chat
        paths = [file.path for file in files if file.kind == "shard"]
        with ThreadPoolExecutor(_PARALLEL_OPENS) as pool:
            shards = list(pool.map(self._open, paths))
        entries = [self.prepared.entry(path, shard) for path, shard in zip(paths, shards, strict=True)]
        if self.tokenizer and self.reader.version > 1:
            foreign = [shard for shard, entry in zip(shards, entries, strict=True) if not entry]
            check_named_tokenizer(foreign, self.tokenizer, self.is_tokenizer_named)
        kinds = Counter(
            f"{'prepared' if entry else shard.format} {shard.dtype} shard"
            for shard, entry in zip(shards, entries, strict=True)
        )
        if texts := [file for file in files if file.kind != "shard"]:
            assert self.tokenizer
            folder, manifest = cached(texts, self.tokenizer, self.reader)
            shards += [self._open(folder / written.path) for written in manifest.shards]
            entries += manifest.shards
            kinds["chat file" if chat else "text file"] = len(texts)
        self.notes += notes_on(files[0].source, [entry for entry in entries if entry])
        identity: list[object] = [
            self._sampled(shard, entry, len(shards)) for shard, entry in zip(shards, entries, strict=True)
        ]
        tape = ConcatenatedShards(shards, self.vocabulary, self._collisions)
        if not len(tape):
            raise UserError(f"{files[0].path} holds no tokens. Name other data.")
        if self.tokenizer and not entries[0]:  # nothing else shows that it is the wrong tokenizer
            self.notes.append(f"{paths[0].name} reads: {self.tokenizer.decode(shards[0][:24])!r:.80}")
        contents = ", ".join(counted(number, kind) for kind, number in kinds.items())
        if chat:
            end_id = self.tokenizer.turn_end_id if self.tokenizer else None
            records = records_of(tape, 0 if end_id is None else self.answer_tail, self.vary_tail)
            layout: list[object] = [identity, end_id, self.answer_tail, *["varied"] * self.vary_tail]
            if self.pack_conversations:
                return Assembled(PackedChat(tape, end_id, records), contents, [*layout, "packed"])
            return Assembled(ChatSource(tape, end_id, records), contents, layout)
        if self.document_rows:
            ids = self._document_marks(shards)
            documents = DocumentSource(TokenSource(tape, len(tape), 0, True, *ids), self.random_shift)
            return Assembled(documents, contents, [identity, "a document a row", self.random_shift, ids])
        marks = self._document_marks(shards) if self.isolate_documents else (None, None)
        source = TokenSource(tape, len(tape), 0, self.isolate_documents, *marks)
        return Assembled(source, contents, [identity, self.isolate_documents, marks])

    def _open(self, path: Path) -> Shard:
        return open_shard(self.copies.get(path, path), self.vocabulary.size, self.dtype)

    def _sampled(self, shard: Shard, entry: Written | None, shards: int) -> tuple[int, str]:
        """Check a wider sample of the ids, and name the shard by its content."""
        ids = shard.ids.sample(max(8, _SAMPLED_WINDOWS // shards))
        shard.check(ids, self.vocabulary.size)
        if self.vocabulary.mask_is_token and (finding := self._collisions.record(ids)):
            self.notes.append(finding)
        return len(shard), entry.digest if entry else hashlib.sha256(
            np.ascontiguousarray(ids).data
        ).hexdigest()

    def _document_marks(self, shards: Sequence[Shard]) -> tuple[int | None, int | None]:
        """The ids that close and that open a document in the shards that have no index."""
        unindexed = [shard for shard in shards if shard.ends is None]
        if not unindexed:
            return None, None
        end_id = self.tokenizer.eos_id if self.tokenizer else None
        if openers := {shard.opening_id for shard in unindexed} - {None}:
            # llm.c's layout is also written with other tokenizers, and so with other ids.
            for opening_id in (*openers, end_id):
                if any(opening_id in shard.ids.sample() for shard in unindexed):
                    return None, opening_id
        elif end_id is not None:
            return end_id, None
        key = "document_rows" if self.document_rows else "isolate_documents"
        raise UserError(
            f"data.{key} needs the ends of documents, and {unindexed[0].path} has none. "
            "Set data.tokenizer to the one whose end token separates them, or turn the key off."
        )
