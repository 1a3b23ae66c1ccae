"""What is to be trained on in a file: documents of text, chat examples, or `input_ids`."""

import itertools
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from mdlm.data import chat
from mdlm.data.decoding import text_blocks
from mdlm.data.records import holds_records, read_records
from mdlm.data.template import ChatTemplate, Example
from mdlm.errors import UserError

DATA_VERSION = 2  # of the rules by which files become tokens. A run keeps those that it began with.
FOR_IMAGES = "Images are read by recipe=mnist_laptop, or data=mnist."

Kind = Literal["shard", "text", "chat", "ids", "masked ids"]

_LOSS_MASKS = ("completion_mask", "assistant_masks", "loss_mask")
_END_LINE = re.compile(r"(?m)\n?^<\|endoftext\|>[ \t]*$\n?")
_PIECE = 2**16  # characters
# Where tokenizers split text anyway, so that a cut changes no token: at a space between two letters, or in
# scripts without spaces, after a lone line end. Each pattern finds the last such place.
_CUTS = [re.compile(f"(?s).*{cut}") for cut in (r"[^\W\d_](?= [^\W\d_])", r"\S\n(?=\w)", r"\S(?= )")]


class Piece(NamedTuple):
    """A document, or a part of a long one, which is tokenised in bounded memory."""

    text: str
    opens: bool
    closes: bool


class Tokens(NamedTuple):
    ids: np.ndarray
    loss_mask: np.ndarray | None = None
    closes: bool = True  # its document
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Reader:
    """conf/data/files.yaml explains the fields. Each method yields None for a record that is empty."""

    text_field: str | None = None
    separator: str | None = None
    columns: Mapping[str, str] | None = None
    version: int = DATA_VERSION

    @property
    def identity(self) -> str:
        """Return the settings as text. Prepared shards store its digest, so its form must stay."""
        first = f"Reader(text_field={self.text_field!r}, separator={self.separator!r})"
        return first if self.version == 1 and not self.columns else repr(self)

    def unused_keys(self, paths: Collection[Path]) -> list[str]:
        """Return the keys that are set, and apply to none of these files."""
        keys = [] if any(map(holds_records, paths)) else ["text_field", "columns"]
        keys += ["separator"] if all(map(holds_records, paths)) else []
        return [key for key in keys if getattr(self, key)]

    def kind(self, path: Path) -> Kind:
        """Return the layout of the first record that has one, so that a broken one is reported as what it is."""
        if not holds_records(path) or self.text_field or "text" in (self.columns or ()):
            return "text"
        kinds = self._parse(path, lambda record: [self._kind_of(record)])
        return next(filter(None, itertools.islice(kinds, 100)), "text")

    def pieces(self, path: Path) -> Iterator[Piece | None]:
        if holds_records(path):
            key = self.text_field or "text"
            return self._parse(path, lambda record: _text_pieces(record, key), {key.lower()})
        if self.separator:
            separator = self.separator.replace("\\n", "\n")
            return _pieces(text_blocks(path), lambda text: text.split(separator), len(separator))
        return _pieces(text_blocks(path), _split_at_end_lines if self.version > 1 else lambda text: [text])

    def chats(self, path: Path, template: ChatTemplate) -> Iterator[Example | None]:
        return self._parse(path, lambda record: template.examples(record) if record else [None])

    def ids(self, path: Path, vocab_size: int, is_masked: bool) -> Iterator[Tokens | None]:
        def parse(record: Any) -> list[Tokens | None]:
            if not (fields := _present(record)):
                return [None]
            ids, loss_mask = _input_ids(fields)
            if len(wrong := ids[(ids < 0) | (ids >= vocab_size)]):
                raise UserError(f"input_ids holds {wrong[0]}, and the tokenizer has {vocab_size:,} ids")
            if not is_masked and not loss_mask.all():
                raise UserError("it has a loss mask, unlike the first record, so it needs a file of its own")
            return [Tokens(ids, loss_mask)]

        return self._parse(path, parse, {"input_ids", "attention_mask", "labels", *_LOSS_MASKS})

    def records(self, path: Path, read: Callable[[Any, str], Any]) -> Iterator:
        """Yield what `read` makes of each record that is not empty, and of its place."""
        for place, record in read_records(path):
            try:
                if record:
                    yield read(_renamed(record, self.columns) if self.columns else record, place)
            except UserError as error:
                raise UserError(f"{place}: {error}.") from None

    def _kind_of(self, record: Any) -> Kind | None:
        fields = _present(record)
        has_ids = "input_ids" in fields and self.version > 1
        if chat.is_chat(fields):
            return "chat"
        if has_ids and not _input_ids(fields)[1].all():
            return "masked ids"
        if "text" in fields:
            return "text"
        if has_ids:
            return "ids"
        return "chat" if fields and chat.is_chat(chat.plain_keys(record)) else None  # with empty cells

    def _parse(self, path: Path, parse: Callable[[Any], Iterable], keys: Collection[str] = ()) -> Iterator:
        """Yield what `parse` finds in each record, whose `columns` are renamed first. An error gets its place."""
        for place, record in read_records(path, () if self.columns else keys):
            try:
                yield from parse(_renamed(record, self.columns) if self.columns else record)
            except UserError as error:
                raise UserError(f"{place}: {error}.") from None


def _renamed(record: Any, columns: Mapping[str, str]) -> Any:
    if not record or not isinstance(record, dict):
        return record
    if missing := [column for column in columns.values() if column not in record]:
        raise UserError(
            f"the record has no {missing[0]!r}, only {', '.join(record):.200}. In columns, write the key that "
            "is read first and your own name second, as in {prompt: query}"
        )
    others = {key: value for key, value in record.items() if key not in columns.values()}
    return others | {key: record[column] for key, column in columns.items()}


def _present(record: Any) -> dict[str, Any]:
    """Return the keys that have a value, since a table gives every record all of its columns."""
    fields = chat.plain_keys(record) if isinstance(record, dict) else {}
    return {key: value for key, value in fields.items() if value is not None}


def _text_pieces(record: Any, key: str) -> Iterable[Piece | None]:
    text = record
    if record and isinstance(record, dict):
        fields = record if key in record else chat.plain_keys(record)
        if key not in fields and key.lower() not in fields:
            raise UserError(
                f"the record has no {key!r}, only {', '.join(record):.200}. Name the right one with "
                "data.text_field, or those of chat with 'data.columns={prompt: A, completion: B}' (for prepare, "
                "drop data.). Images need data=mnist"
            )
        text = fields.get(key, fields.get(key.lower()))
    if text in (None, {}, []):
        return [None]
    if not isinstance(text, str):
        raise UserError(f"there is {text!r:.60} where text should be. For chat, leave text_field unset")
    chat.check_unicode(text)
    return _document_pieces(text, opens=True) if text.strip() else [None]


def _input_ids(fields: Mapping[str, Any]) -> tuple[np.ndarray, np.ndarray]:
    """Return a record's ids and loss mask, less its padding, as the trainers of transformers and TRL read them."""

    def integers(key: str) -> np.ndarray:
        values = chat.decoded(fields.get(key))  # a CSV cell spells a list as JSON
        is_whole = isinstance(values, list) and set(map(type, values)) <= {int, bool}
        if not is_whole or max(map(abs, values), default=0) >= 2**63:
            raise UserError(f"{key} must be a list of integers, not {values!r:.60}")
        if key != "input_ids" and len(values) != len(ids):
            raise UserError(f"{key} has {len(values):,} entries, and input_ids {len(ids):,}")
        return np.array(values, np.int64)

    ids = integers("input_ids")
    loss_mask = np.ones(len(ids), bool)
    if isinstance(chat.decoded(fields.get("labels")), list):  # else it is the class of a text
        labels = integers("labels")
        loss_mask = labels != -100
        if np.any(labels[loss_mask] != ids[loss_mask]):
            raise UserError("labels must repeat input_ids, unshifted, or be -100")
    for key in fields.keys() & _LOSS_MASKS:
        loss_mask &= integers(key) != 0
    attended = integers("attention_mask") != 0 if "attention_mask" in fields else slice(None)
    return ids[attended], loss_mask[attended]


def _split_at_end_lines(text: str) -> list[str]:
    return _END_LINE.split(text) if "<|endoftext|>" in text else [text]


def _pieces(blocks: Iterable[str], split: Callable[[str], list[str]], lookahead: int = 0) -> Iterator[Piece]:
    """Yield the documents that `split` finds, by a separator that may straddle blocks by `lookahead` characters."""
    rest = ""
    opens = True
    for block in blocks:
        *documents, rest = split(rest + block)
        for text in documents:
            yield from _document_pieces(text, opens)
            opens = True
        *parts, rest = _cut(rest, _PIECE + lookahead)
        for part in parts:
            yield Piece(part, opens, closes=False)
            opens = False
    yield from _document_pieces(rest, opens)


def _document_pieces(text: str, opens: bool) -> list[Piece]:
    """Return a document's pieces, or with `opens` false its last ones. A blank document has none."""
    parts = _cut(text, _PIECE) if text.strip() or not opens else []
    return [Piece(part, opens and number == 1, number == len(parts)) for number, part in enumerate(parts, 1)]


def _cut(text: str, longest_rest: int) -> list[str]:
    parts = []
    start = 0
    while len(text) - start > longest_rest:
        matches = (cut.match(text, start, start + _PIECE) for cut in _CUTS)
        stop = next((match.end() for match in matches if match), start + _PIECE)
        parts.append(text[start:stop])
        start = stop
    return [*parts, text[start:]]
