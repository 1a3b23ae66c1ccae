"""The data that `data.path` names, opened as a corpus: files, then shards, then sources."""

import hashlib
import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

from pydantic import Field

from mdlm.core.outputs import writable_folder
from mdlm.data.bpe import BPE, train_bpe
from mdlm.data.cache import digest
from mdlm.data.chat import plain_keys
from mdlm.data.chat_source import ChatSource, PackedChat, examples_of
from mdlm.data.corpus import (
    GENERAL,
    IGNORE,
    OPTIONAL_SOURCES,
    SFT,
    SYNTHETIC_TOKENS,
    VALIDATION,
    Corpus,
    synthetic_corpus,
)
from mdlm.data.documents import Reader
from mdlm.data.formats import open_shard
from mdlm.data.holdout import FileSource, split_off_ends, without_validation
from mdlm.data.listing import PLACES, list_local
from mdlm.data.manifest import PREPARE_AGAIN, TOKENIZER_FOLDER, counted, notes_on
from mdlm.data.prompts import PROMPT_KEYS
from mdlm.data.records import holds_records
from mdlm.data.remote import check_address, is_remote, list_files, stage
from mdlm.data.selection import DataFile, Selection, some
from mdlm.data.shard import ConcatenatedShards, Shard
from mdlm.data.source import Joined, Source
from mdlm.data.token_source import DocumentSource, TokenSource, document_marks
from mdlm.data.tokenise import cached_shards
from mdlm.data.tokenizer import ByteTokenizer, Tokenizer
from mdlm.data.tokenizer_files import load_tokenizer
from mdlm.errors import Count, Natural, NonNegative, Positive, UserError, did_you_mean
from mdlm.vocabulary import Vocabulary

log = logging.getLogger(__name__)

T = TypeVar("T")

_MOST_HELD_OUT = 2**22  # tokens
_SAMPLED_WINDOWS = 4096  # of a source's shards, in all: 16M tokens


class _Opened(NamedTuple):
    source: FileSource
    contents: str
    identity: Sequence[object]  # changes with the tokens and their layout. Checkpoints store its digest.


@dataclass(frozen=True)
class Files:
    """conf/data/files.yaml explains each key. Nothing is read before `open`."""

    path: str | None
    val_path: str | None = None
    val_fraction: Annotated[float, Field(gt=0, lt=1)] = 0.1
    tokenizer: str | None = None
    vocab_size: Count | None = None
    mask_id: Natural | None = None
    dtype: Literal["uint8", "uint16", "uint32", "int32", "int64"] | None = None
    text_field: str | None = None
    separator: str | None = None
    sources: dict[str, str | list[str]] | None = None
    weights: dict[str, NonNegative] | None = None
    isolate_documents: bool = False
    answer_tail: Natural | None = None
    stage_dir: str | None = None
    document_rows: bool = False
    random_shift: bool = False
    pack_conversations: bool | None = False
    vary_tail: bool = True
    columns: dict[str, str] | None = None
    config: str | None = None
    split: str | None = None
    val_split: str | None = None
    max_gb: Positive | None = None
    allow_overlap: bool = False
    named_sources: Sequence[str] = ()
    version: Literal[1, 2] = 2

    def __post_init__(self) -> None:
        if self.random_shift and not self.document_rows:
            raise UserError("data.random_shift moves a document in its padding. Add data.document_rows=true.")

    def open(self, inherited: Tokenizer | None = None, download: bool = True) -> Corpus:
        """Return the corpus. `inherited` is the tokenizer of the model that the run starts from.

        Without `download`, nothing is fetched or staged, and data that is not at hand is replaced by random tokens.
        """
        if not self.is_at_hand and not download:
            return self._synthetic(inherited)
        if not self.is_at_hand:  # so that no mistake waits for the download
            self.check_paths()
            self._stage([])
            if self.tokenizer not in (None, BPE):
                self._vocabulary(load_tokenizer(str(self.tokenizer)))
        notes: list[str] = []
        files = self._find(notes)
        names = sorted({file.source for file in files} - {VALIDATION})
        self._check_sources(names, notes)
        if self.pack_conversations and not any(file.holds_chat for file in files):
            raise UserError(
                f"data.pack_conversations=true is for chat records, and data.path={self.path} has none. Set it "
                "to false: data.isolate_documents keeps the documents of plain text apart."
            )
        tokenizer = self._tokenizer(files, inherited)
        files = self._stage(files) if download else files
        groups = {name: [file for file in files if file.source == name] for name in names}
        opened = {name: self._source(groups[name], tokenizer, notes) for name in names}
        contents = {name: opened[name].contents for name in names}
        sources = {name: opened[name].source for name in names}

        end_id = tokenizer.eos_id if tokenizer else None
        if given := [file for file in files if file.source == VALIDATION]:
            validation, contents[VALIDATION] = self._validation(given, tokenizer, notes)
            if self.val_path is None:  # a name such as dev-guide.md may not have been meant so
                notes.append(f"Held out: {some([file.name for file in given])}")
            if not self._may_overlap:
                sources = without_validation(sources, validation, end_id, notes)
        else:
            sources, validation, contents[VALIDATION] = self._split_ends(sources, end_id, notes)

        vocabulary = self._vocabulary(tokenizer)
        weights = {name: float((self.weights or {}).get(name, sources[name].tokens)) for name in names}
        identity = [(name, opened[name].identity, sources[name].tokens, weights[name]) for name in names]
        fingerprint = digest(identity, vocabulary)
        corpus = Corpus(vocabulary, tokenizer, dict(sources), weights, _joined(validation), fingerprint)
        return replace(corpus, origin=self.required_path(), contents=contents, notes=tuple(notes))

    def open_whole(self, inherited: Tokenizer | None = None) -> Corpus:
        """Return a corpus with all of `path` as its validation data, and nothing to train on."""
        path = self.required_path()
        notes: list[str] = []
        selection = replace(self._selection("data.path"), held_out=True)
        if not (files := selection.find(path, "data.path", self._reader, notes)):
            raise UserError(f"data.path={path} has nothing to read. {' '.join(notes)}")
        tokenizer = self._tokenizer(files, inherited)
        parts, contents = self._validation(self._stage(files), tokenizer, notes)
        for note in notes:
            log.info(note)
        corpus = Corpus(self._vocabulary(tokenizer), tokenizer, {}, {}, _joined(parts), fingerprint="")
        return replace(corpus, origin=path, contents={VALIDATION: contents}, notes=tuple(notes))

    def open_records(
        self, inherited: Tokenizer | None, download: bool, read: Callable[..., T], whole: bool = False
    ) -> tuple[Corpus, list[T], list[T]]:
        """Return a corpus without sources, and what `read` makes of each training and each validation record.

        With `whole`, all of `path` is read as `open_whole` reads it, into the first list.
        """
        if not self.is_at_hand and not download:
            return self._synthetic(inherited), [], []
        notes: list[str] = []
        path = self.required_path()
        selection = replace(self._selection("data.path"), held_out=True)
        files = selection.find(path, "data.path", self._reader, notes) if whole else self._find(notes)
        tokenizer = (
            load_tokenizer(self.tokenizer, inherited)
            if self.tokenizer and self.tokenizer != BPE
            else inherited
        )
        if tokenizer is None:
            raise UserError(
                "The model has no tokenizer, so it cannot read prompts. Name it with data.tokenizer."
            )
        training: list[T] = []
        validation: list[T] = []
        for file in files:
            if not holds_records(file.path):
                raise UserError(
                    f"{file.path} holds no records. Name JSON, CSV, Parquet or Arrow files with prompts."
                )
            part = validation if file.source == VALIDATION and not whole else training
            part += self._reader.records(file.path, partial(read, tokenizer=tokenizer))
        if not training:
            raise UserError(f"data.path={path} has no records to read. {' '.join(notes)}")
        corpus = Corpus(self._vocabulary(tokenizer), tokenizer, {}, {}, Joined([]), fingerprint="")
        return replace(corpus, origin=path, notes=tuple(notes)), training, validation

    def holds_plain_text(self) -> bool:
        """Say whether the first file is text or token shards, and not records with prompts."""
        files = self._find([])
        if not files or not holds_records(files[0].path):
            return bool(files)
        keys: Any = next(self._reader.records(files[0].path, lambda record, _: record), {})
        return not files[0].holds_chat and not (
            isinstance(keys, dict) and plain_keys(keys).keys() & PROMPT_KEYS
        )

    def required_path(self) -> str:
        if self.path is None:
            raise UserError(f"data.path= is required. {PLACES}")
        return self.path

    def check_paths(self) -> None:
        """Check the paths as far as that can be done without reading or fetching a file."""
        for key, path in ("data.path", self.path), ("data.val_path", self.val_path):
            if path and is_remote(path):
                check_address(path, key)
            elif path is not None and not (listing := list_local(path, key)).alone:
                self._selection(key).data_names(listing, defaultdict(list))

    def raw_text_bytes(self, download: bool = True) -> int | None:
        """Return the size of the training files, or None if any of the data is tokenised already."""
        if self.path is None or not (download or self.is_at_hand):
            return SYNTHETIC_TOKENS
        files = self._find([])
        if not files or any(file.holds_ids for file in files):
            return None
        return sum(file.size for file in files if file.source != VALIDATION)

    @property
    def is_at_hand(self) -> bool:
        return self.path is not None and not is_remote(self.path) and not is_remote(self.val_path)

    @property
    def _may_overlap(self) -> bool:
        return self.allow_overlap or self.version == 1

    @property
    def _reader(self) -> Reader:
        return Reader(self.text_field, self.separator, self.columns, self.version)

    def _selection(self, key: str) -> Selection:
        if key == "data.val_path":
            config = self.config if self.val_path == self.path else None
            return Selection(config=config, split=self.val_split, version=self.version, held_out=True)
        val_split = None if self.val_path else self.val_split
        names = self.sources or {}, self.weights or (), self.named_sources
        return Selection(*names, self.config, self.split, val_split, self.max_gb, self.version)

    def _find(self, notes: list[str]) -> list[DataFile]:
        files = self._selection("data.path").find(self.required_path(), "data.path", self._reader, notes)
        training = [file for file in files if file.source != VALIDATION]
        validation = [file for file in files if file.source == VALIDATION]
        if self.val_path is not None:
            selection = self._selection("data.val_path")
            validation = selection.find(self.val_path, "data.val_path", self._reader, notes)
            if not validation:
                raise UserError(f"data.val_path={self.val_path} has nothing to read. {' '.join(notes)}")
        held_out = {file.path.resolve() for file in validation}  # they may also be reached through `path`
        kept = [file for file in training if file.path.resolve() not in held_out]
        if training and not kept:
            raise UserError(
                "The validation data holds all of data.path, and is never trained on. Name other files in "
                "data.val_path, or set it to null to hold out a split."
            )
        return kept + [replace(file, source=VALIDATION) for file in validation]

    def _check_sources(self, names: Collection[str], notes: list[str]) -> None:
        if not names:
            raise UserError(
                f"data.path={self.path} has nothing to train on: its files are validation data, or left out. "
                f"Name a single file, or give them a source: data.sources='{{general: \"*\"}}'. {' '.join(notes)}"
            )
        if unknown := sorted(set(self.weights or ()) - {*names, *OPTIONAL_SOURCES, *self.named_sources}):
            raise UserError(f"data.weights.{unknown[0]} has no files. {did_you_mean(unknown[0], names)}")
        if self.weights and (unweighted := sorted(set(names) - set(self.weights))):
            raise UserError(f"The source {unweighted[0]} has no weight. Add one to data.weights, even 0.")

    def _tokenizer(self, files: Sequence[DataFile], inherited: Tokenizer | None) -> Tokenizer | None:
        """Return the named tokenizer, else that of prepared shards, else the inherited one, else bytes for text."""
        if self.tokenizer == BPE:  # a run that continues has its own already
            return inherited or train_bpe(files, self._reader, self.vocab_size, self.val_fraction)
        tokenizer = load_tokenizer(self.tokenizer, inherited) if self.tokenizer else None
        if tokenizer and self.version == 1:
            tokenizer.start_ids = []
        for folder in dict.fromkeys(file.path.absolute().parent.parent for file in files if file.entry):
            own = load_tokenizer(folder / TOKENIZER_FOLDER)
            tokenizer = tokenizer or own
            if not tokenizer.same_ids(own):
                raise UserError(
                    f"{folder} was prepared with the tokenizer {own.name}, and the run uses {tokenizer.name}. "
                    "Use the same one, or prepare the data again."
                )
        if tokenizer or inherited:
            return tokenizer or inherited
        if not (tokenised := [file.path for file in files if file.holds_ids]):
            return ByteTokenizer()
        if others := [file.path for file in files if file.kind != "shard"]:
            raise UserError(f"{others[0]} needs the tokenizer of {tokenised[0]}'s ids. Set data.tokenizer.")
        if self.vocab_size is None:
            largest = open_shard(tokenised[0], dtype=self.dtype).ids.sample().max(initial=0)
            raise UserError(
                f"{tokenised[0]} holds token ids (up to {largest} in a sample) but not their vocabulary. "
                "Set data.tokenizer, such as openai-community/gpt2, or data.vocab_size."
            )
        return None

    def _vocabulary(self, tokenizer: Tokenizer | None) -> Vocabulary:
        needed = tokenizer.vocab_size if tokenizer else 0
        is_trained = tokenizer and self.tokenizer == BPE  # a small text runs out of pairs to merge
        size = needed if is_trained else self.vocab_size or needed
        if size < needed:
            raise UserError(f"data.vocab_size={size} is less than the {needed:,} ids of the tokenizer.")
        if self.mask_id is not None and self.mask_id > size:
            raise UserError(f"data.mask_id={self.mask_id} is past the vocabulary of {size:,}. Drop it.")
        return Vocabulary(size, size if self.mask_id is None else self.mask_id)

    def _stage(self, files: list[DataFile]) -> list[DataFile]:
        if not self.stage_dir:
            return files
        folder = writable_folder(self.stage_dir, "data.stage_dir")
        copies = stage([file.path for file in files if file.kind == "shard"], folder)
        return [replace(file, path=copies.get(file.path, file.path)) for file in files]

    def _split_ends(
        self, sources: dict[str, FileSource], end_id: int | None, notes: list[str]
    ) -> tuple[dict[str, FileSource], list[FileSource], str]:
        """Return the sources less their ends, those ends, and what they are made of."""
        total = sum(source.tokens for source in sources.values())
        fraction = min(self.val_fraction, _MOST_HELD_OUT / total)
        ends = [end for source in sources.values() if (end := source.split(fraction)[1]).tokens]
        if not ends:
            raise UserError(f"data.path={self.path} is too small to hold any out. Set data.val_path.")
        if self._may_overlap:
            sources = {name: source.split(fraction)[0] for name, source in sources.items()}
        else:
            sources, ends = split_off_ends(sources, fraction, end_id, notes)
        percent = 100 * sum(end.tokens for end in ends) / total
        each = " of each source" if len(sources) > 1 else ""
        return sources, ends, f"the last {percent:.2g}%{each}" if ends else "so there is no val/nelbo"

    def _validation(
        self, files: Sequence[DataFile], tokenizer: Tokenizer | None, notes: list[str]
    ) -> tuple[list[FileSource], str]:
        """Return the plain tokens and the chat among `files`, and what they are made of."""
        groups = ([file for file in files if file.holds_chat == chat] for chat in (False, True))
        opened = [self._source(group, tokenizer, notes) for group in groups if group]
        return [each.source for each in opened], ", ".join(each.contents for each in opened)

    def _source(self, files: Sequence[DataFile], tokenizer: Tokenizer | None, notes: list[str]) -> _Opened:
        if other := next((file for file in files if file.holds_chat != files[0].holds_chat), None):
            raise UserError(
                f"The source {other.source} would hold chat and plain tokens ({files[0].name}, {other.name}). "
                "Give one of them a source of its own with data.sources."
            )
        shards, contents, hashes = self._shards(files, tokenizer, notes)
        if files[0].holds_chat:
            end_id = tokenizer.turn_end_id if tokenizer else None
            examples = examples_of(shards, 0 if end_id is None else self.answer_tail, self.vary_tail)
            identity = [hashes, end_id, self.answer_tail, *(["varied"] if self.vary_tail else [])]
            if self.pack_conversations is False:
                return _Opened(ChatSource(shards, end_id, examples), contents, identity)
            return _Opened(PackedChat(shards, end_id, examples), contents, [*identity, "packed"])
        marks: tuple[int | None, int | None] = None, None
        if self.document_rows or self.isolate_documents:
            key = "document_rows" if self.document_rows else "isolate_documents"
            marks = document_marks(shards.shards, tokenizer.eos_id if tokenizer else None, key)
        if self.document_rows:
            documents = DocumentSource(shards, len(shards), 0, True, *marks, random_shift=self.random_shift)
            return _Opened(documents, contents, [hashes, "a document a row", self.random_shift, marks])
        source = TokenSource(shards, len(shards), 0, self.isolate_documents, *marks)
        return _Opened(source, contents, [hashes, self.isolate_documents, marks])

    def _shards(
        self, files: Sequence[DataFile], tokenizer: Tokenizer | None, notes: list[str]
    ) -> tuple[ConcatenatedShards, str, list[tuple[int, str]]]:
        """Open and check one source's shards, after tokenising its text. Also return words for them, and hashes."""
        vocabulary = self._vocabulary(tokenizer)
        texts = [file for file in files if file.kind != "shard"]
        stored = [file for file in files if file.kind == "shard"]
        files = stored + (cached_shards(texts, tokenizer, self._reader) if texts and tokenizer else [])
        with ThreadPoolExecutor(8) as pool:  # on a network mount, opening is mostly waiting
            shards = list(pool.map(lambda file: open_shard(file.path, vocabulary.size, self.dtype), files))
        if not any(shards):
            raise UserError(f"{files[0].path} holds no tokens. Name other data.")
        hashes = []
        masks = 0
        for file, shard in zip(files, shards, strict=True):
            if file.entry and not file.entry.describes(shard):
                raise UserError(f"{file.path} or a file beside it is not as prepared. {PREPARE_AGAIN}")
            ids = shard.ids.sample(max(8, _SAMPLED_WINDOWS // len(shards)))
            shard.check(ids, vocabulary.size)
            masks += int((ids == vocabulary.mask_id).sum()) if vocabulary.mask_is_token else 0
            content = file.entry.digest if file.entry else hashlib.sha256(ids.data).hexdigest()
            hashes.append((len(shard), content))

        name = files[0].source
        notes += notes_on(name, [file.entry for file in files if file.entry])
        if masks:
            notes.append(f"In {name}: tokens that equal the mask id ({masks:,} in a sample) are not scored.")
        foreign = [shard for file, shard in zip(files, shards, strict=True) if not file.entry]
        if tokenizer and foreign:  # little else shows that it is the wrong tokenizer
            notes.append(f"{foreign[0].path.name} reads: {tokenizer.decode(foreign[0][:24])!r:.80}")
            if self.version > 1:
                _check_made_with(foreign, tokenizer, is_named=self.tokenizer not in (None, BPE))
        kinds = Counter(
            f"{'prepared' if file.entry else shard.format} {shard.dtype} shard"
            for file, shard in zip(stored, shards, strict=False)
        )
        kinds.update("chat file" if file.holds_chat else "text file" for file in texts)
        contents = ", ".join(counted(number, kind) for kind, number in kinds.items())
        return ConcatenatedShards(shards, vocabulary), contents, hashes

    def _synthetic(self, inherited: Tokenizer | None) -> Corpus:
        self.check_paths()
        why = "data.path is not set, and a real run needs it" if self.path is None else "Not downloaded"
        note = f"{why}: random tokens stand in for the data, so all that follows from its size is a guess."
        tokenizer = inherited
        if self.vocab_size is None and self.tokenizer and self.tokenizer != BPE:
            tokenizer = load_tokenizer(self.tokenizer)
        elif self.vocab_size is None and tokenizer is None:
            tokenizer = ByteTokenizer()
            note += " So is the vocabulary, until data.tokenizer is set."
        names = set(self.weights or self.sources or ()) - {VALIDATION, IGNORE}
        if self.named_sources and names >= set(self.named_sources):  # `general` is then only for stray files
            names.discard(GENERAL)
        names = names or {SFT if self.pack_conversations else GENERAL}
        weights = {name: (self.weights or {}).get(name, 1.0) for name in sorted(names)}
        padding = 64 if self.answer_tail is None else self.answer_tail
        vocabulary = self._vocabulary(tokenizer)
        corpus = synthetic_corpus(vocabulary, weights, padding if self.pack_conversations else None)
        return replace(corpus, tokenizer=tokenizer, origin=self.path or "no data", notes=(note,))


def describe_download(data: object, key: str, address: str) -> str:
    """Say what the `address` in `key` of the data would fetch, and where to."""
    try:
        listing = list_files(address, key)
        selection = data._selection(key) if isinstance(data, Files) else None
        names = selection.choose(listing, defaultdict(list)) if selection else listing.names
    except UserError:  # which the run itself then reports
        return f"{address}, whose size could not be found"
    size = sum(map(listing.size, names))
    return f"{address}: {size / 1e9:,.1f} GB in {len(names):,} files, to {listing.root}"


def _check_made_with(shards: Sequence[Shard], tokenizer: Tokenizer, is_named: bool) -> None:
    """Refuse shards whose metadata names another tokenizer. One that cannot be loaded needs the user's word."""
    for name, shard in {shard.tokenizer_name: shard for shard in shards}.items():
        if not name or (name != BPE and Path(name).name == Path(tokenizer.name).name != "tokenizer.json"):
            continue
        is_same = is_named
        with suppress(UserError):
            is_same = is_named if name == BPE else tokenizer.same_ids(load_tokenizer(name))
        if not is_same:
            raise UserError(
                f"{shard.path} was made with the tokenizer {name}, as its metadata says, and {tokenizer.name} is in "
                "use. Prepare the text again with that, or name the shards' own in data.tokenizer."
            )


def _joined(sources: Sequence[Source]) -> Source:
    return sources[0] if len(sources) == 1 else Joined(sources)
