"""The data that `data.path` names, opened as a corpus."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Literal

from pydantic import Field

from mdlm.core.outputs import writable_folder
from mdlm.data.assembly import Assembled, Assembly
from mdlm.data.bpe import BPE, train_bpe
from mdlm.data.cache import digest
from mdlm.data.corpus import Corpus
from mdlm.data.discovery import Found, discover, without_copies
from mdlm.data.documents import Reader
from mdlm.data.formats import open_shard
from mdlm.data.holding_out import FileSource, without_validation
from mdlm.data.listing import PLACES, list_local
from mdlm.data.names import GENERAL, VALIDATION, WELL_KNOWN
from mdlm.data.prepared import Prepared
from mdlm.data.remote import check_address, is_remote
from mdlm.data.selection import Selection, some
from mdlm.data.source import Joined, Source
from mdlm.data.staging import stage
from mdlm.data.stand_in import STAND_IN_TOKENS, stand_in
from mdlm.data.tokenizer import ByteTokenizer, Tokenizer
from mdlm.data.tokenizer_files import load_tokenizer
from mdlm.errors import Count, Natural, NonNegative, Positive, UserError, did_you_mean
from mdlm.vocabulary import Vocabulary

log = logging.getLogger(__name__)

MOST_HELD_OUT = 2**22  # tokens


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
            raise UserError("data.random_shift moves a document within its row. Add data.document_rows=true.")

    def required_path(self) -> str:
        if self.path is None:
            raise UserError(f"data.path= is required. {PLACES}")
        return self.path

    def check_paths(self) -> None:
        """As far as can be told without reading or fetching a file."""
        for key, path in ("data.path", self.path), ("data.val_path", self.val_path):
            if path and is_remote(path):
                check_address(path, key)
            elif path is not None and not (listing := list_local(path, key)).alone:
                self.selection.data_names(listing, defaultdict(list))

    def open(self, inherited: Tokenizer | None = None, download: bool = True) -> Corpus:
        """`inherited` is the tokenizer of the model that the run starts from.

        Without `download`, nothing is fetched or staged, and random tokens stand in for data that is not at hand.
        """
        if not self._is_at_hand:
            if not download:
                return self._stand_in(inherited)
            self._check_before_download()
        files, prepared, notes = self._find()
        groups = _by_source(file for file in files if file.source != VALIDATION)
        if not groups:
            raise UserError(
                f"data.path={self.path} has nothing to train on: its files are validation data, or left out. "
                + "".join(f"{note}. " for note in notes)
                + "Name other files or a single one, or give the files a source: data.sources='{general: \"*\"}'."
            )
        self._check_weights(groups)
        assembly = self._assembly(files, prepared, inherited, staged=download)
        parts = {name: assembly.assemble(group) for name, group in groups.items()}
        contents = {name: part.contents for name, part in parts.items()}
        validation_files = [file for file in files if file.source == VALIDATION]
        if given := _assembled(assembly, validation_files):
            sources = {name: part.source for name, part in parts.items()}
            held_out = [part.source for part in given]
            contents[VALIDATION] = ", ".join(part.contents for part in given)
            if self.val_path is None:  # a name such as dev-guide.md may not have been meant so
                notes.append(f"Held out: {some([file.name for file in validation_files])}")
        else:
            sources, held_out, contents[VALIDATION] = self._split_ends(parts)
        if self._keeps_validation_out:
            end_id = assembly.tokenizer.eos_id if assembly.tokenizer else None
            sources, overlaps = without_validation(sources, held_out, end_id, is_split=not given)
            notes += overlaps
        weights = {
            name: float(self.weights[name] if self.weights else sources[name].tokens) for name in sources
        }
        identity = [(name, parts[name].identity, sources[name].tokens, weights[name]) for name in sources]
        return Corpus(
            assembly.vocabulary,
            assembly.tokenizer,
            dict(sources),
            weights,
            _joined(held_out),
            digest(identity, assembly.vocabulary),
            self.required_path(),
            contents,
            (*notes, *assembly.notes),
        )

    def raw_text_bytes(self, download: bool = True) -> int | None:
        """Return the size of the training files, or None if any of the data is tokenised already."""
        if self.path is None or not (download or self._is_at_hand):
            return STAND_IN_TOKENS
        files, _, _ = self._find()
        if not files or any(file.holds_ids for file in files):
            return None
        return sum(file.path.stat().st_size for file in files if file.source != VALIDATION)

    def open_whole(self, inherited: Tokenizer | None = None) -> Corpus:
        """Every token of `path` as the validation data, and no sources to train on."""
        found = discover(
            self.required_path(), "data.path", self._reader, replace(self.selection, held_out=True)
        )
        files, prepared, notes = found.files, Prepared([found]), found.notes
        if not files:
            raise UserError(f"data.path={self.path} has nothing to read. {' '.join(notes)}")
        assembly = self._assembly(files, prepared, inherited, staged=True)
        parts = _assembled(assembly, files)
        for note in *notes, *assembly.notes:
            log.info(note)
        return Corpus(
            assembly.vocabulary,
            assembly.tokenizer,
            sources={},
            weights={},
            validation=_joined([part.source for part in parts]),
            fingerprint=digest([part.identity for part in parts], assembly.vocabulary),
            origin=self.required_path(),
            contents={VALIDATION: ", ".join(part.contents for part in parts)},
            notes=(*notes, *assembly.notes),
        )

    @property
    def selection(self) -> Selection:
        """Return what chooses among the files of `path`."""
        return Selection(
            self.sources or {},
            self.weights or (),
            self.named_sources,
            self.config,
            self.split,
            None if self.val_path else self.val_split,
            self.max_gb,
            self.version,
        )

    @property
    def val_selection(self) -> Selection:
        """Return what chooses among the files of `val_path`."""
        config = self.config if self.val_path == self.path else None
        return Selection(config=config, split=self.val_split, version=self.version, held_out=True)

    @property
    def _reader(self) -> Reader:
        return Reader(self.text_field, self.separator, self.columns, self.version)

    @property
    def _is_at_hand(self) -> bool:
        return self.path is not None and not is_remote(self.path) and not is_remote(self.val_path)

    @property
    def _keeps_validation_out(self) -> bool:
        return self.version > 1 and not self.allow_overlap

    def _find(self) -> tuple[list[Found], Prepared, list[str]]:
        found = [discover(self.required_path(), "data.path", self._reader, self.selection)]
        files = found[0].files
        if self.val_path is not None:
            found.append(given := discover(self.val_path, "data.val_path", self._reader, self.val_selection))
            if not given.files:
                raise UserError(f"data.val_path={self.val_path} has nothing to read. {' '.join(given.notes)}")
            files = [file for file in files if file.source != VALIDATION]
            if files and {file.path.resolve() for file in files} <= {
                file.path.resolve() for file in given.files
            }:
                raise UserError(
                    f"data.val_path={self.val_path} holds all of data.path, and validation data is never "
                    "trained on. Name other files, or set it to null to hold out a split."
                )
            files += [replace(file, source=VALIDATION) for file in given.files]
        # The same file may also be reached through `path`, or through a link.
        held_out = {file.path.resolve() for file in files if file.source == VALIDATION}
        files = [file for file in files if file.source == VALIDATION or file.path.resolve() not in held_out]
        files, copies = without_copies(files) if self._keeps_validation_out else (files, [])
        return files, Prepared(found), [*(note for each in found for note in each.notes), *copies]

    def _split_ends(self, parts: dict[str, Assembled]) -> tuple[dict[str, FileSource], list[FileSource], str]:
        """Return the sources less their ends, those ends, and words for them."""
        fraction = min(self.val_fraction, MOST_HELD_OUT / sum(part.source.tokens for part in parts.values()))
        splits = {name: part.source.split(fraction) for name, part in parts.items()}
        ends: list[FileSource] = [end for _, end in splits.values() if end.tokens]
        if not ends:
            raise UserError(
                f"data.path={self.path} is too small to hold any out. Add data, or data.val_path."
            )
        words = f"the last {100 * fraction:.3g}%{' of each source' if len(parts) > 1 else ''}"
        return {name: kept for name, (kept, _) in splits.items()}, ends, words

    def _assembly(
        self, files: Sequence[Found], prepared: Prepared, inherited: Tokenizer | None, staged: bool
    ) -> Assembly:
        if self.pack_conversations and not any(file.holds_chat for file in files):
            raise UserError(
                f"data.pack_conversations=true is for chat records, and data.path={self.path} has none. Name "
                "chat, or set it to false: plain text fills its rows anyway, and data.isolate_documents keeps "
                "its documents apart."
            )
        tokenizer: Tokenizer | None
        if self.tokenizer == BPE:  # a run that continues has its own already
            tokenizer = inherited or train_bpe(files, self._reader, self.vocab_size, self.val_fraction)
        else:
            named = load_tokenizer(self.tokenizer, inherited) if self.tokenizer else None
            if named and self.version == 1:  # those rules added no start token
                named.start_ids = []
            tokenizer = prepared.tokenizer(named) or inherited
        shards = [file.path for file in files if file.kind == "shard"]
        if tokenizer is None and (
            ids := [file.path for file in files if file.holds_ids and file.kind != "shard"]
        ):
            raise UserError(f"{ids[0]} holds input_ids. Set data.tokenizer to the tokenizer that made them.")
        if tokenizer is None and not shards:
            tokenizer = ByteTokenizer()
        if tokenizer is None and len(shards) < len(files):
            text = next(file.path for file in files if file.kind != "shard")
            raise UserError(f"{text} needs the tokenizer that {shards[0]} was made with. Set data.tokenizer.")
        if tokenizer is None and self.vocab_size is None:
            largest = open_shard(shards[0], dtype=self.dtype).ids.sample().max(initial=0)
            raise UserError(
                f"{shards[0]} holds token ids (up to {largest} in a sample) but not their vocabulary. "
                "Set data.tokenizer, such as openai-community/gpt2, or data.vocab_size."
            )
        vocabulary = self._vocabulary(tokenizer)
        copies = shards
        if staged and self.stage_dir:
            copies = stage(shards, writable_folder(self.stage_dir, "data.stage_dir"))
        return Assembly(
            tokenizer,
            self.tokenizer not in (None, BPE),
            vocabulary,
            self._reader,
            prepared,
            dict(zip(shards, copies, strict=True)),
            self.dtype,
            self.isolate_documents,
            self.answer_tail,
            self.document_rows,
            self.random_shift,
            self.pack_conversations is not False,
            self.vary_tail,
        )

    def _vocabulary(self, tokenizer: Tokenizer | None) -> Vocabulary:
        needed = tokenizer.vocab_size if tokenizer else 0
        size = self.vocab_size or needed
        if tokenizer and self.tokenizer == BPE:  # a small text runs out of pairs to merge
            size = needed
        if tokenizer and size < needed:
            raise UserError(
                f"data.vocab_size={size} is less than the {needed:,} ids of the tokenizer {tokenizer.name}. "
                "Set it to null, or name the right data.tokenizer."
            )
        if self.mask_id is not None and self.mask_id > size:
            raise UserError(
                f"data.mask_id={self.mask_id} is past the vocabulary of {size:,}. "
                "Set it to null, or to a token's id."
            )
        return Vocabulary(size, size if self.mask_id is None else self.mask_id)

    def _check_weights(self, sources: Iterable[str]) -> None:
        if not self.weights:
            return
        for name in sorted(self.weights.keys() - {*sources, *WELL_KNOWN, *self.named_sources}):
            raise UserError(
                f"data.weights names {name}, and no file belongs to it. {did_you_mean(name, sources)}"
            )
        for name in sorted(set(sources) - self.weights.keys()):
            raise UserError(f"The source {name} has no weight. Add it to data.weights; 0 leaves it out.")

    def _check_before_download(self) -> None:
        self.check_paths()
        if self.stage_dir:
            writable_folder(self.stage_dir, "data.stage_dir")
        if self.tokenizer and self.tokenizer != BPE:
            self._vocabulary(load_tokenizer(self.tokenizer))

    def _stand_in(self, inherited: Tokenizer | None) -> Corpus:
        self.check_paths()
        why = "data.path is not set, and a real run needs it" if self.path is None else "Not downloaded"
        note = f"{why}: random tokens stand in for the data, so all that follows from its size is a guess."
        tokenizer = inherited
        if self.vocab_size is None and self.tokenizer and self.tokenizer != BPE:
            tokenizer = load_tokenizer(self.tokenizer)
        elif self.vocab_size is None and tokenizer is None:
            tokenizer = ByteTokenizer()
            note += " So is the vocabulary, until data.tokenizer is set."
        named = set(self.weights or self.sources or ())
        if self.named_sources and named >= set(self.named_sources):  # `general` is then only for stray files
            named.discard(GENERAL)
        return stand_in(
            self.path or "no data",
            self._vocabulary(tokenizer),
            tokenizer,
            named,
            self.weights,
            (64 if self.answer_tail is None else self.answer_tail) if self.pack_conversations else None,
            note,
        )


def _by_source(files: Iterable[Found]) -> dict[str, list[Found]]:
    groups: dict[str, list[Found]] = {}
    for file in sorted(files, key=lambda file: file.source):
        group = groups.setdefault(file.source, [])
        if group and group[0].holds_chat != file.holds_chat:
            raise UserError(
                f"The source {file.source} would hold chat and plain tokens ({group[0].name}, {file.name}). "
                "Give one of them a source of its own with data.sources."
            )
        group.append(file)
    return groups


def _assembled(assembly: Assembly, files: Sequence[Found]) -> list[Assembled]:
    """The plain tokens among `files`, and the chat."""
    groups = ([file for file in files if file.holds_chat == chat] for chat in (False, True))
    return [assembly.assemble(group) for group in groups if group]


def _joined(sources: Sequence[Source]) -> Source:
    return sources[0] if len(sources) == 1 else Joined(sources)
