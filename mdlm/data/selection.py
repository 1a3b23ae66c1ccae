"""Chooses the files to read, and the source of each. Their names decide, so only what is chosen is downloaded."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from mdlm.data.corpus import GENERAL, IGNORE, SFT, VALIDATION
from mdlm.data.decoding import content_suffix, first_bytes, is_binary
from mdlm.data.documents import DATA_VERSION, FOR_IMAGES, Kind, Reader
from mdlm.data.formats import DATATROVE_SIDECARS, SHARD_SUFFIXES, sidecars
from mdlm.data.listing import ARCHIVE_SUFFIXES, Listing, is_archive, list_archive
from mdlm.data.manifest import MANIFEST, TOKENIZER_FOLDER, ShardEntry, manifest_entries
from mdlm.data.records import JSON_SUFFIXES, PARQUET_SUFFIXES, RECORD_SUFFIXES
from mdlm.data.remote import list_files, matches_pattern
from mdlm.data.splits import TEST, TRAIN, declared_splits, has_phrase, split_of, stale_arrow_files
from mdlm.errors import UserError, did_you_mean

_FORMATS = "text, Markdown, JSON, CSV, TSV, Parquet or Arrow files, archives of them, or .bin, .npy or .ds token shards"
_TEXT_SUFFIXES = (".txt", ".text", ".md", ".markdown", *RECORD_SUFFIXES)
_DATA_SUFFIXES = {  # by data.version
    1: (*SHARD_SUFFIXES, ".txt", ".text", *JSON_SUFFIXES, *PARQUET_SUFFIXES),
    2: (*SHARD_SUFFIXES, *_TEXT_SUFFIXES, *ARCHIVE_SUFFIXES),
}
# Read as plain text or as bare ids, these would train without complaint on their own syntax.
_OTHER_FORMATS = {".xlsx", ".xls", ".ods", ".docx", ".pdf", ".7z", ".lz4", ".png", ".jpg", ".jpeg"}
_OTHER_FORMATS |= {".pt", ".pth", ".pkl", ".npz", ".safetensors", ".h5", ".hdf5", ".tfrecord", ".mds"}
_TOOL_FILES = re.compile(
    rf"(?i).*(\.idx|{'|'.join(map(re.escape, DATATROVE_SIDECARS))})|(.*[-_.])?(vocab\.json|vocab\.txt|merges\.txt)"
    r"|(manifest|config|state|dataset_infos?|dataset_dict|tokenizer|tokenizer_config|special_tokens_map)\.json"
)
_ABOUT_THE_DATA = re.compile(r"(?i)(readme|licen[cs]e|notice|requirements)(\.md|\.txt|\.rst)?|source\.md")

LeftOut = defaultdict[str, list[str]]  # names, by the reason


@dataclass(frozen=True)
class DataFile:
    path: Path
    name: str  # below data.path
    source: str
    kind: Kind
    entry: ShardEntry | None = None  # of a prepared shard

    @property
    def size(self) -> int:
        return self.path.stat().st_size

    @property
    def holds_ids(self) -> bool:
        return self.kind not in ("text", "chat")

    @property
    def holds_chat(self) -> bool:
        """Say whether it holds examples with a prompt, which is not scored."""
        if self.kind == "shard":
            return self.path.with_suffix(".ds.answers").exists()
        return self.kind in ("chat", "masked ids")


@dataclass(frozen=True)
class Selection:
    """conf/data/files.yaml explains most fields."""

    sources: Mapping[str, str | Sequence[str]] = field(default_factory=dict)
    weighted: Collection[str] = ()  # the sources that have a weight
    named_sources: Sequence[str] = ()
    config: str | None = None
    split: str | None = None
    val_split: str | None = None
    max_gb: float | None = None
    version: int = DATA_VERSION
    held_out: bool = False  # all that is read is to be scored, and nothing trained on

    def __post_init__(self) -> None:
        if wrong := [source for source in self.sources if not re.fullmatch(r"\w[\w.-]*", source)]:
            raise UserError(f"{wrong[0]!r} cannot name a source. Use letters, digits, dots and dashes.")

    def find(
        self, path: str, key: str, reader: Reader, notes: list[str], output: Path | None = None
    ) -> list[DataFile]:
        """Fetch and return the chosen files, and note what is left out. The `output` of `prepare` is no input."""
        listing = list_files(path, key)
        if listing.alone and is_archive(listing.names[0]):
            listing.fetch(listing.names)
            listing = list_archive(listing.root / listing.names[0], listing.origin)
        if output:
            names = [name for name in listing.names if output not in (listing.root / name).resolve().parents]
            listing = replace(listing, names=names)
        left_out: LeftOut = defaultdict(list)
        chosen = self.choose(listing, left_out)
        listing.fetch(_with_sidecars(chosen, listing))
        found = list(self._unpacked(listing, chosen, left_out))
        names = [*listing.names, *left_out["ignored"], *(name for _, name, _ in found)]
        for source, pattern in self._rules():
            if not any(matches_pattern(name, pattern) for name in names):
                raise UserError(f"The pattern {pattern} of {source} matches no file, such as {names[0]}.")

        entries = manifest_entries(listing, [path for path, _, _ in found])
        files = []
        for place, name, source in found:
            if listing.alone or first_bytes(place):
                file = DataFile(place, name, source, _kind(place, reader), entries.get(place.absolute()))
                is_sft = file.holds_chat and source != VALIDATION and not self._ruled(name)
                files.append(replace(file, source=SFT) if is_sft else file)
            else:
                left_out["empty"].append(name)
        files = self._texts_or_shards(files, left_out, needs_text=output is not None)
        notes += [f"Left out, as {why}: {some(names)}" for why, names in left_out.items() if names]
        unused = reader.unused_keys([file.path for file in files if file.kind != "shard"])
        notes += [f"{key} has no effect on the files of {listing.origin}" for key in unused]
        return files

    def choose(self, listing: Listing, left_out: LeftOut) -> dict[str, str]:
        """Return each file to read, with its source as far as its name tells."""
        if listing.alone:
            if (self.config or self.split or self.val_split) and not is_archive(listing.names[0]):
                raise UserError(f"{listing.origin} is one file, without configs or splits. Drop that key.")
            return {name: self._ruled(name) or GENERAL for name in listing.names}
        names = self.data_names(listing, left_out)
        purposes = self._purposes(listing, names)
        left_out["another config or split"] += [name for name in names if name not in purposes]
        sources = defaultdict(list)
        for name in sorted(purposes):
            if source := self._source_of(name, purposes[name], left_out):
                sources[source].append(name)
        sizes = {source: sum(map(listing.size, sources[source])) for source in sources.keys() - {VALIDATION}}
        chosen: dict[str, str] = {}
        for source, own in sources.items():
            if self.max_gb and source in sizes:
                # Without weights, the mixture follows the sizes, so every source is cut alike.
                size = sizes[source] if self.weighted else sum(sizes.values())
                kept = _spread(own, self.max_gb * 1e9 / max(1, size))
                left_out[f"beyond data.max_gb={self.max_gb}"] += sorted(set(own) - set(kept))
                own = kept
            chosen |= dict.fromkeys(own, source)
        return dict(sorted(chosen.items()))

    def data_names(self, listing: Listing, left_out: LeftOut) -> list[str]:
        """Return the files of a known suffix. A pattern that matches none, such as *.py, takes what it matches."""
        olmo_indices = {f"{name[:-4]}.csv.gz" for name in listing.names if name.endswith(".npy")}
        spare = stale_arrow_files(listing) | olmo_indices
        candidates = []
        for name in listing.names:
            file = Path(name).name
            if _ABOUT_THE_DATA.fullmatch(file) or (self.version == 1 and file.lower() == "source.txt"):
                left_out["not data"].append(name)
            elif not _TOOL_FILES.fullmatch(file) and name not in spare:
                candidates.append(name)
        data = [name for name in candidates if content_suffix(name) in _DATA_SUFFIXES[self.version]]
        if not data and not listing.whole:
            data = candidates
        if not data:
            found = f"It has {some(candidates)}; a glob reads any suffix. " if candidates else ""
            raise UserError(f"{listing.origin} holds no data. {found}Name {_FORMATS}. {FOR_IMAGES}")
        left_out["not data"] += sorted(set(candidates) - set(data))
        return data

    def _purposes(self, listing: Listing, names: list[str]) -> dict[str, str]:
        """Return the files of the chosen config and splits, each with TRAIN, VALIDATION or TEST."""
        splits = declared_splits(listing, names, self.config) if self.version > 1 else None
        asked = list(filter(None, [self.val_split, self.split]))
        if splits is None and not asked:
            return {name: split_of(name) for name in names}
        if splits is None:
            splits = defaultdict(list)
            for name in names:
                splits[next((each for each in asked if has_phrase(name, each)), split_of(name))].append(name)
        if unknown := [split for split in asked if split not in splits]:
            raise UserError(f"{listing.origin} has no split {unknown[0]}. {did_you_mean(unknown[0], splits)}")

        def meant_for(purpose: str) -> list[str]:
            return [split for split in splits if split_of(split) == purpose and split not in asked]

        if self.split:
            read = [self.split]
        elif self.held_out:
            read = meant_for(VALIDATION) or meant_for(TEST) or list(splits)
        elif len(read := [TRAIN] if TRAIN in splits else meant_for(TRAIN)) != 1:
            raise UserError(
                f"{listing.origin} has no split named train. Set data.split (split for prepare) to one of: "
                f"{', '.join(splits):.1000}."
            )
        purposes = {name: TRAIN for split in read for name in splits[split]}
        if not self.held_out:
            validation = [self.val_split] if self.val_split else meant_for(VALIDATION)
            purposes |= {name: VALIDATION for split in validation for name in splits[split]}
        return purposes

    def _source_of(self, name: str, purpose: str, left_out: LeftOut) -> str | None:
        """Return None for a file that is left out. docs/data.md has these rules as a table."""
        ruled = self._ruled(name)
        if ruled == IGNORE or (not ruled and purpose == TEST and not self.held_out):
            left_out["ignored" if ruled else "a test split"].append(name)
            return None
        if ruled or purpose == VALIDATION:
            return ruled or VALIDATION
        # The longest name comes first, so that web-news is not taken for web.
        for source in sorted(set(self.weighted) - {GENERAL}, key=lambda source: (-len(source), source)):
            if has_phrase(name, source):
                return source
        if any(has_phrase(name, word) for word in ("smoltalk", "sft", "instruct")):
            return SFT
        if GENERAL in self.weighted:
            return GENERAL
        folder, slash, _ = name.partition("/")
        by_folder = folder if slash and not is_archive(folder) else GENERAL
        return next((source for source in self.named_sources if has_phrase(name, source)), by_folder)

    def _rules(self) -> Iterator[tuple[str, str]]:
        for source, patterns in self.sources.items():
            for pattern in [patterns] if isinstance(patterns, str) else patterns:
                yield source, pattern

    def _ruled(self, name: str) -> str | None:
        """Return the first of `sources` that names this file."""
        return next((source for source, pattern in self._rules() if matches_pattern(name, pattern)), None)

    def _unpacked(
        self, listing: Listing, chosen: Mapping[str, str], left_out: LeftOut
    ) -> Iterator[tuple[Path, str, str]]:
        """Yield each file's path, name and source, with an archive's members in its place."""
        for name, source in chosen.items():
            if not is_archive(name):
                yield listing.root / name, name, source
                continue
            archive = list_archive(listing.root / name, str(listing.root / name))
            for member in self.data_names(archive, left_out):
                purpose = VALIDATION if source == VALIDATION else split_of(member)
                if own := self._source_of(f"{name}/{member}", purpose, left_out):
                    yield archive.root / member, f"{name}/{member}", own

    def _texts_or_shards(self, files: list[DataFile], left_out: LeftOut, needs_text: bool) -> list[DataFile]:
        """Drop text that lies beside shards. It is nearly always what they were made from, validation included."""
        shards = [file for file in files if file.kind == "shard"]
        kinds = {file.holds_chat for file in shards}
        texts = [file for file in files if file.kind != "shard" and not self._ruled(file.name)]
        dropped = shards if needs_text else [file for file in texts if file.holds_chat in kinds]
        names = {file.name for file in dropped}
        left_out["token shards" if needs_text else "text beside shards"] = sorted(names)
        return [file for file in files if file.name not in names]


def some(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3:,} more" if len(names) > 3 else "")


def _spread(names: list[str], fraction: float) -> list[str]:
    """Return evenly spread files. The last is among them, so that the held-out end stays the same."""
    count = math.ceil(min(fraction, 1) * len(names))
    return [names[-1 - index * len(names) // count] for index in range(count)]


def _with_sidecars(names: Collection[str], listing: Listing) -> list[str]:
    """Return the remote files that reading `names` takes."""
    files = [Path(name) for name in names]
    shards = [file for file in files if file.suffix.lower() in SHARD_SUFFIXES]
    folders = {shard.parent.parent for shard in shards}  # of `prepare`
    files += [file for shard in shards for file in sidecars(shard)] + [each / MANIFEST for each in folders]
    wanted = {file.as_posix() for file in files}
    tokenizers = tuple(f"{(folder / TOKENIZER_FOLDER).as_posix()}/" for folder in folders)
    return [name for name in listing.remote_sizes if name in wanted or name.startswith(tokenizers)]


def _kind(path: Path, reader: Reader) -> Kind:
    suffix = content_suffix(path)
    if suffix in SHARD_SUFFIXES:
        return "shard"
    if suffix in _TEXT_SUFFIXES:
        return reader.kind(path)
    if "ubyte" in path.name:
        raise UserError(f"{path} is an IDX file, not text. {FOR_IMAGES}")
    if path.name.lower().endswith((".idx", *DATATROVE_SIDECARS)):
        raise UserError(f"{path} only describes a shard. Name the shard, or its folder.")
    if suffix in (*_OTHER_FORMATS, *ARCHIVE_SUFFIXES):
        raise UserError(f"{path} is a {suffix} file, which is not read here. Data is {_FORMATS}.")
    return "shard" if is_binary(path) else "text"
