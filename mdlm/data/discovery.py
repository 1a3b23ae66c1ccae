"""Which source each file belongs to."""

import fnmatch
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from mdlm.data.decoding import first_bytes, is_binary
from mdlm.data.documents import FOR_IMAGES, Reader, content_suffix
from mdlm.data.listing import FORMATS, SHARD_SUFFIXES, TEXT_SUFFIXES, Listing
from mdlm.data.names import DOMAINS, GENERAL, IGNORE, SFT, VALIDATION
from mdlm.errors import UserError

Rules = Mapping[str, str | Sequence[str]]  # a source's name, and globs on the path below the root

_VALIDATION_WORDS = ("val", "valid", "validation", "eval", "dev", "heldout", "held-out", "holdout")
_SFT_WORDS = ("smoltalk", "sft", "instruct")
# Read as plain text or as bare ids, these would train without complaint on their own syntax.
_OTHER_FORMATS = {".csv", ".tsv", ".xlsx", ".arrow", ".docx", ".pdf", ".zip", ".tar", ".tgz", ".7z", ".lz4"}
_OTHER_FORMATS |= {".pt", ".pth", ".pkl", ".npz", ".safetensors", ".h5", ".hdf5", ".tfrecord", ".mds"}
_OTHER_FORMATS |= {".png", ".jpg", ".jpeg"}


@dataclass(frozen=True)
class Found:
    path: Path
    name: str  # below the root
    source: str
    kind: Literal["shard", "text", "chat"]

    @property
    def holds_chat(self) -> bool:
        return self.kind == "chat" or (self.kind == "shard" and self.path.with_suffix(".ds.answers").exists())


def discover(
    listing: Listing,
    reader: Reader,
    rules: Rules,
    weighted: Collection[str] = (),
    everything: bool = False,
    text_only: bool = False,
) -> tuple[list[Found], list[str]]:
    """The files, and notes on what was left out.

    `weighted` names further sources to look for. `everything` keeps test splits too.
    """
    ruled = _apply(rules, listing.names)
    found: list[Found] = []
    left_out: dict[str, list[str]] = {"not data": listing.unknown, "empty": [], "a test split": []}
    for name in listing.names:
        path = listing.root / name
        if ruled.get(name) == IGNORE:
            continue
        if not listing.alone and not first_bytes(path):
            left_out["empty"].append(name)
        elif not (everything or listing.alone or name in ruled or is_validation(name)) and has_phrase(
            name, "test"
        ):
            left_out["a test split"].append(name)
        else:
            file = Found(path, name, GENERAL, _kind(path, reader))
            source = ruled.get(name) or _source(name, file.holds_chat, listing.alone, weighted)
            found.append(Found(path, name, source, file.kind))

    if text_only:
        spare = {file.name for file in found if file.kind == "shard"}
    else:
        # Text beside shards is nearly always what they were made from, and would leak their validation split.
        sharded = {file.holds_chat for file in found if file.kind == "shard"}
        spare = {
            file.name for file in found if file.kind != "shard" and file.holds_chat in sharded
        } - ruled.keys()
    left_out["token shards" if text_only else "text beside shards"] = sorted(spare)
    notes = [f"Left out, as {why}: {_some(names)}" for why, names in left_out.items() if names]
    found = [file for file in found if file.name not in spare]
    return found, notes + reader.idle_keys([file.path for file in found if file.kind == "text"])


def _apply(rules: Rules, names: Sequence[str]) -> dict[str, str]:
    ruled: dict[str, str] = {}
    for source, patterns in rules.items():
        if not re.fullmatch(r"\w[\w.-]*", source):
            raise UserError(f"{source!r} cannot name a source. Use letters, digits, dots and dashes.")
        for pattern in [patterns] if isinstance(patterns, str) else patterns:
            matches = [name for name in names if matches_pattern(name, pattern)]
            if not matches:
                raise UserError(
                    f"The pattern {pattern} of the source {source} matches no file. "
                    f"Write it for paths such as {_some(names)}."
                )
            ruled = dict.fromkeys(matches, source) | ruled
    return ruled


def matches_pattern(name: str, pattern: str) -> bool:
    """A pattern names files or a folder, and its * also crosses folders."""
    forms = {pattern, pattern.replace("**/", ""), f"{pattern.rstrip('/')}/*"}
    return name == pattern or any(fnmatch.fnmatchcase(name, form) for form in forms)


def _kind(path: Path, reader: Reader) -> Literal["shard", "text", "chat"]:
    suffix = content_suffix(path)
    if "ubyte" in path.name and suffix not in SHARD_SUFFIXES + TEXT_SUFFIXES:
        raise UserError(f"{path} is an IDX file, not text. {FOR_IMAGES}")
    if suffix in _OTHER_FORMATS:
        raise UserError(f"{path} is a {suffix} file, which is not read. Convert it: data is {FORMATS}.")
    if suffix in SHARD_SUFFIXES or (suffix not in TEXT_SUFFIXES and is_binary(first_bytes(path))):
        return "shard"
    return "chat" if reader.holds_chat(path) else "text"


def _source(name: str, chat: bool, alone: bool, weighted: Collection[str]) -> str:
    if not alone and is_validation(name):
        return VALIDATION
    if chat:
        return SFT
    if alone:
        return GENERAL
    # The longest name first, so that web-news is not taken for web.
    for source in sorted(set(weighted) - {GENERAL}, key=lambda source: (-len(source), source)):
        if has_phrase(name, source):
            return source
    if any(has_phrase(name, word) for word in _SFT_WORDS):
        return SFT
    folder, below, _ = name.partition("/")
    source = next((domain for domain in DOMAINS if has_phrase(name, domain)), folder if below else GENERAL)
    return GENERAL if GENERAL in weighted else source


def is_validation(name: str) -> bool:
    return any(has_phrase(name, word) for word in _VALIDATION_WORDS)


def has_phrase(name: str, phrase: str) -> bool:
    """Whole words only: medieval.bin has no val, and val2.bin has."""
    return _words(phrase) in _words(name)


def _words(text: str) -> str:
    return " ".join(["", *re.findall(r"[^\W\d_]+|\d+", text.lower()), ""])


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3:,} more" if len(names) > 3 else "")
