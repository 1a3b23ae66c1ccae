"""What `prepare` records beside its shards, and what they are checked against."""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

import pydantic

from mdlm.core.outputs import write_whole
from mdlm.data.listing import Listing
from mdlm.data.shard import Shard
from mdlm.errors import UserError

MANIFEST = "manifest.json"
TOKENIZER_FOLDER = "tokenizer"
PREPARE_AGAIN = "Copy the whole folder again, or run the same prepare command again."
_FORMAT = "mdlm-shards"
VERSION = 1


class ShardEntry(pydantic.BaseModel):
    path: str
    chat: bool
    tokens: int = 0
    documents: int = 0
    skipped: int = 0  # records that were empty or had no answer
    unheeded: dict[str, int] = {}  # records, by what was left out of them or added
    chat_version: int = 1  # of the rules that turned its records into tokens
    digest: str = ""  # of its content
    seal: int | None = None  # of its checksums, which shards of 0.1.0 lack
    # Where the next shard starts: after this many items of this input file.
    file: int = 0
    items: int = 0
    inputs: str = ""  # a digest of the input files up to that one, as they were then

    def describes(self, shard: Shard) -> bool:
        is_sealed_alike = self.seal in (None, shard.ids.seal)
        return is_sealed_alike and len(shard) == self.tokens and self.chat == (shard.answers is not None)


class Manifest(pydantic.BaseModel):
    format: str = _FORMAT
    version: int = VERSION
    data_version: int = 1  # the rules by which the input is read
    tokenizer: str
    vocab_size: int
    dtype: str
    settings: str  # a digest of everything but the input's content that decides the shards
    complete: bool = False
    tokens: int = 0
    documents: int = 0
    shards: list[ShardEntry] = []

    def write(self, folder: Path) -> None:
        self.tokens = sum(shard.tokens for shard in self.shards)
        self.documents = sum(shard.documents for shard in self.shards)
        write_whole(folder / MANIFEST, self.model_dump_json(indent=1) + "\n")

    @staticmethod
    def read(folder: Path) -> "Manifest | None":
        """Return None if there is no manifest, or only another tool's."""
        path = folder / MANIFEST
        try:
            if not path.is_file() or _FORMAT.encode() not in (content := path.read_bytes()):
                return None
            if (version := json.loads(content)["version"]) <= VERSION:
                return Manifest.model_validate_json(content)
        except (OSError, ValueError, KeyError, TypeError) as error:
            cause = " ".join(str(error).splitlines()[:3])
            raise UserError(f"{path} is damaged: {cause}. {PREPARE_AGAIN}") from None
        raise UserError(f"{path} has version {version}, and this mdlm reads {VERSION}. Upgrade mdlm.")

    def describe(self) -> str:
        lines = [f"{self.tokens:,} tokens of {self.tokenizer}, stored as {self.dtype}"]
        for source in dict.fromkeys(Path(shard.path).parent for shard in self.shards):
            shards = [shard for shard in self.shards if Path(shard.path).parent == source]
            tokens = sum(shard.tokens for shard in shards)
            documents = sum(shard.documents for shard in shards)
            lines.append(f"  {source}: shards {len(shards):,}, tokens {tokens:,}, documents {documents:,}")
            lines += [f"    {note}" for note in notes_on(str(source), shards)]
        return "\n".join(lines)


def manifest_entries(listing: Listing, files: Iterable[Path]) -> dict[Path, ShardEntry]:
    """Return the entries of the prepared folders that `files` lie in. Refuse one that is not whole."""
    entries: dict[Path, ShardEntry] = {}
    root = listing.root.absolute()
    for folder in {file.absolute().parent.parent for file in files if file.suffix == ".ds"}:
        if not (manifest := Manifest.read(folder)):
            continue
        if not manifest.complete:
            raise UserError(f"{folder} is not finished. Run the same prepare command, which will continue.")
        entries |= {folder / entry.path: entry for entry in manifest.shards}
    for path in entries:
        if listing.whole and root in path.parents and not listing.size(path.relative_to(root).as_posix()):
            raise UserError(f"{path} belongs to the prepared data and is missing or empty. {PREPARE_AGAIN}")
    return entries


def notes_on(source: str, shards: Sequence[ShardEntry]) -> list[str]:
    """Return notes on the records that tokenising skipped or changed."""
    counts = sum((Counter(shard.unheeded) for shard in shards), Counter[str]())
    for shard in shards:
        counts[f"no {'answer' if shard.chat else 'text'}, skipped"] += shard.skipped
    notes = [f"In {source}: {counted(number, 'record')} with {what}." for what, number in (+counts).items()]
    if any(shard.chat and shard.chat_version == 1 for shard in shards):
        notes.append(
            f"In {source}: chat shards of 0.1.0, whose tokens are wrong for several turns, reasoning, tools and "
            "answers marked as bad. For a new run, prepare the records again into a new folder."
        )
    return notes


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
