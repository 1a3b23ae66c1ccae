"""What `prepare` records beside its shards."""

import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import pydantic

from mdlm.core.outputs import write_whole
from mdlm.data.shard import Shard
from mdlm.errors import UserError

MANIFEST = "manifest.json"
TOKENIZER_FOLDER = "tokenizer"
_FORMAT, VERSION = "mdlm-shards", 1


class Written(pydantic.BaseModel):
    """One shard."""

    path: str
    chat: bool
    tokens: int
    documents: int
    skipped: int  # records that were empty or had no answer
    unheeded: dict[str, int] = {}  # records, by what was left out of them or added
    chat_version: int = 1  # of the rules that turned its records into tokens
    digest: str  # of its ids
    seal: int | None = None  # of its checksums, which shards of 0.1.0 lack
    # Where the next shard starts: after this many items of this input file.
    file: int
    items: int
    inputs: str  # a digest of the input files up to that one, as they were then

    def describes(self, shard: Shard) -> bool:
        if self.seal is not None and self.seal != getattr(shard.ids.checksums, "seal", None):
            return False
        return len(shard) == self.tokens and self.chat == (shard.answers is not None)


def notes_on(source: str, shards: Sequence[Written]) -> list[str]:
    """What tokenising passed over."""
    counts = sum((Counter(shard.unheeded) for shard in shards), Counter[str]())
    for shard in shards:
        counts[f"no {'answer' if shard.chat else 'text'}, skipped"] += shard.skipped
    notes = [
        f"In {source}: {counted(number, 'record')} with {what}." for what, number in counts.items() if number
    ]
    if any(shard.chat and shard.chat_version == 1 for shard in shards):
        notes.append(
            f"In {source}: chat shards of 0.1.0, whose tokens are wrong for several turns, reasoning, tools and "
            "answers marked as bad. For a new run, prepare the records again into a new folder."
        )
    return notes


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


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
    shards: list[Written] = []

    def write(self, folder: Path) -> None:
        self.tokens = sum(shard.tokens for shard in self.shards)
        self.documents = sum(shard.documents for shard in self.shards)
        write_whole(folder / MANIFEST, self.model_dump_json(indent=1).encode() + b"\n")

    @staticmethod
    def read(folder: Path) -> "Manifest | None":
        """None if there is no manifest, or only another tool's."""
        path = folder / MANIFEST
        try:
            content = path.read_bytes() if path.is_file() else b""
            if _FORMAT.encode() not in content.replace(b"\0", b""):  # without them, UTF-16 reads as ASCII
                return None
            stored = json.loads(content)
            if stored["version"] > VERSION:
                raise UserError(
                    f"{path} has version {stored['version']}, and this mdlm reads {VERSION}. Upgrade mdlm."
                )
            return Manifest.model_validate(stored)
        except UserError:
            raise
        except (OSError, ValueError, KeyError, TypeError) as error:
            cause = " ".join(str(error).splitlines()[:3])
            raise UserError(f"{path} is damaged: {cause}. Restore it, or prepare the data again.") from None
