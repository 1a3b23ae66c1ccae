"""`tokenizer=bpe`: a byte-level BPE, trained on the training split of the corpus itself."""

import logging
import math
from collections.abc import Iterable, Iterator, Sequence

import tokenizers
from tokenizers.pre_tokenizers import ByteLevel

from mdlm.data.cache import cache_path, cached_file, content_digest, digest
from mdlm.data.corpus import VALIDATION
from mdlm.data.documents import Reader
from mdlm.data.selection import DataFile
from mdlm.data.tokenizer import END_OF_TEXT, ByteTokenizer, Tokenizer
from mdlm.errors import UserError

log = logging.getLogger(__name__)

BPE = "bpe"
_SAMPLE_CHARACTERS = 2**27


def suitable_vocab_size(corpus_bytes: int) -> int:
    """Return a power of two that grows with the root of the corpus size: 4,096 for 1 MB, 16,384 for 16 MB."""
    nearest = 4 * 2 ** round(math.log2(max(corpus_bytes, 1)) / 2)
    return min(max(nearest, 512), 32_768)


def train_bpe(files: Sequence[DataFile], reader: Reader, size: int | None, val_fraction: float) -> Tokenizer:
    """Train a BPE on `files`, or load it from the cache. It never reads the validation data."""
    if shards := [file.path for file in files if file.holds_ids]:
        raise UserError(f"A BPE is trained on text, and {shards[0]} holds token ids. Name their tokenizer.")
    training = [file for file in files if file.source != VALIDATION]
    size = size or suitable_vocab_size(sum(file.size for file in training))
    if size < 257:  # the bytes, and the end of a document
        raise UserError(f"vocab_size={size} is too small for a BPE. Use 257 or more.")
    # The split is made in tokens, which do not exist yet, so leave a margin as large as the split itself.
    usable_fraction = 1.0 if len(training) < len(files) else (1 - val_fraction) ** 2

    def train() -> str:
        log.info(f"Training a BPE of {size:,} tokens on the training split.")
        backend = tokenizers.Tokenizer(tokenizers.models.BPE())
        backend.pre_tokenizer = ByteLevel(add_prefix_space=False)
        backend.decoder = tokenizers.decoders.ByteLevel()
        trainer = tokenizers.trainers.BpeTrainer(
            vocab_size=size,
            initial_alphabet=ByteLevel.alphabet(),
            special_tokens=[END_OF_TEXT],
            max_token_length=32,
            show_progress=False,
        )
        backend.train_from_iterator(list(_sample(training, reader, usable_fraction)), trainer)
        return backend.to_str()

    contents = [(file.source, content_digest(file.path)) for file in training]
    key = digest(contents, reader.identity, size, usable_fraction)
    path = cached_file(cache_path("tokenizers", key, "tokenizer.json"), train)
    return Tokenizer(BPE, tokenizers.Tokenizer.from_file(str(path)), {"eos_token": END_OF_TEXT})


def _sample(files: Sequence[DataFile], reader: Reader, usable_fraction: float) -> Iterator[str]:
    """Yield the start of each file, in proportion to its size, less the end of each source."""
    corpus_bytes = sum(file.size for file in files)
    texts: dict[str, list[str]] = {source: [] for source in sorted(file.source for file in files)}
    for file in files:
        count = math.ceil(file.size / corpus_bytes * _SAMPLE_CHARACTERS)
        texts[file.source] += _first_characters(_texts(file, reader), count)
    for parts in texts.values():
        yield from _first_characters(parts, int(usable_fraction * sum(map(len, parts))))


def _texts(file: DataFile, reader: Reader) -> Iterator[str]:
    if file.kind == "chat":
        chats = reader.chats(file.path, ByteTokenizer().template)
        return (chat.text.replace(END_OF_TEXT, "") for chat in chats if chat)
    return (piece.text for piece in reader.pieces(file.path) if piece)


def _first_characters(texts: Iterable[str], count: int) -> Iterator[str]:
    for text in texts:
        yield text[:count]
        count -= len(text)
        if count <= 0:
            return
