"""What `mdlm prepare` does."""

import logging
from collections.abc import Sequence

from mdlm.core.outputs import writable_folder
from mdlm.data.bpe import BPE, train_bpe
from mdlm.data.cache import digest, writing_to
from mdlm.data.documents import DATA_VERSION, Reader
from mdlm.data.files import Files
from mdlm.data.manifest import Manifest
from mdlm.data.selection import Selection
from mdlm.data.tokenise import SHARD_TOKENS, write_shards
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
        raise UserError(f"output={folder} holds other files. Name a new or empty folder.")
    if vocab_size and tokenizer != BPE:
        raise UserError(f"vocab_size is for tokenizer=bpe, and {tokenizer} has a size of its own. Drop it.")
    version = earlier.data_version if earlier and earlier.shards else DATA_VERSION
    loaded = None if tokenizer == BPE else load_tokenizer(tokenizer)
    if loaded and version == 1:
        loaded.start_ids = []
    reader = Reader(text_field, separator, columns, version)
    selection = Selection(sources or {}, (), named_sources, config, split, val_split, max_gb, version)
    notes: list[str] = []
    if not (files := selection.find(input, "input", reader, notes, folder.resolve())):
        raise UserError(f"input={input} has no text or chat to tokenise. {' '.join(notes)}")
    for note in notes:
        log.info(note)
    loaded = loaded or train_bpe(files, reader, vocab_size, Files.val_fraction)
    files.sort(key=lambda file: (file.source, not file.holds_chat))
    stamps = [digest(file.size, file.path.stat().st_mtime_ns) for file in files]
    with writing_to(folder, "Set output to a folder that is writable and has room."):
        return write_shards(files, stamps, folder, loaded, reader, shard_tokens)
