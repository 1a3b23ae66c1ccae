"""What `python -m mdlm.prepare` does."""

import logging
from collections.abc import Sequence
from pathlib import Path

from mdlm.core.outputs import writable_folder
from mdlm.data.bpe import BPE, train_bpe
from mdlm.data.cache import digest, writing_to
from mdlm.data.discovery import discover, without_copies
from mdlm.data.documents import Reader
from mdlm.data.files import Files
from mdlm.data.manifest import Manifest, notes_on
from mdlm.data.names import DATA_VERSION
from mdlm.data.selection import Selection
from mdlm.data.tokenising import SHARD_TOKENS, Input, Tokenising
from mdlm.data.tokenizer_files import load_tokenizer
from mdlm.errors import Count, Positive, UserError

log = logging.getLogger(__name__)


def prepare(
    input: str,
    output: str,
    tokenizer: str,
    text_field: str | None = None,
    separator: str | None = None,
    sources: dict[str, str | list[str]] | None = None,
    shard_tokens: Count = SHARD_TOKENS,
    vocab_size: Count | None = None,
    columns: dict[str, str] | None = None,
    config: str | None = None,
    split: str | None = None,
    val_split: str | None = None,
    max_gb: Positive | None = None,
    named_sources: Sequence[str] = (),
) -> Manifest:
    """Tokenise `input` into `output`, with a folder for each source. conf/prepare.yaml explains each key."""
    folder = writable_folder(output, "output")
    earlier = Manifest.read(folder)
    if not earlier and any(folder.glob("[!.]*")):
        raise UserError(
            f"output={folder} holds other files, which are left as they are. Name a new or empty folder."
        )
    if vocab_size and tokenizer != BPE:
        raise UserError(f"vocab_size is for tokenizer=bpe, and {tokenizer} has a size of its own. Drop it.")
    loaded = None if tokenizer == BPE else load_tokenizer(tokenizer)
    version = earlier.data_version if earlier and earlier.shards else DATA_VERSION
    if loaded and version == 1:  # those rules added no start token
        loaded.start_ids = []
    reader = Reader(text_field, separator, columns, version)
    selection = Selection(sources or {}, (), named_sources, config, split, val_split, max_gb, version)
    found = discover(input, "input", reader, selection, prepared_into=folder.resolve())
    files, copies = without_copies(found.files) if version > 1 else (found.files, [])
    if not files:
        raise UserError(
            f"input={input} has no text or chat to tokenise. "
            + "".join(f"{note}. " for note in found.notes)
            + "Name other files; token shards are trained on as they are."
        )
    for note in *found.notes, *copies:
        log.info(note)
    loaded = loaded or train_bpe(files, reader, vocab_size, Files.val_fraction)
    inputs = []
    for file in sorted(files, key=lambda file: (file.source, not file.holds_chat)):
        status = file.path.stat()
        inputs.append(Input(file, digest(status.st_size, status.st_mtime_ns)))
    with writing_to(folder, "Set output to a folder that is writable and has room."):
        return Tokenising(inputs, folder, loaded, reader, shard_tokens).run()


def summary(manifest: Manifest) -> str:
    lines = [f"{manifest.tokens:,} tokens of {manifest.tokenizer}, stored as {manifest.dtype}"]
    for source in dict.fromkeys(Path(shard.path).parent for shard in manifest.shards):
        shards = [shard for shard in manifest.shards if Path(shard.path).parent == source]
        tokens, documents = sum(shard.tokens for shard in shards), sum(shard.documents for shard in shards)
        lines.append(f"  {source}: shards {len(shards):,}, tokens {tokens:,}, documents {documents:,}")
        lines += [f"    {note}" for note in notes_on(str(source), shards)]
    return "\n".join(lines)
