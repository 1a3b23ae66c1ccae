"""`tokenizer=bpe`: a byte-level BPE, trained on the training split of the corpus itself."""

import logging
import math
from collections.abc import Iterator, Sequence

import tokenizers

from mdlm.core.outputs import write_whole
from mdlm.data.cache import MOVE_CACHE, cache_path, content_digest, digest, writing_to
from mdlm.data.discovery import Found
from mdlm.data.documents import Reader
from mdlm.data.names import VALIDATION
from mdlm.data.tokenizer import END_OF_TEXT, ByteTokenizer, Tokenizer
from mdlm.errors import UserError

log = logging.getLogger(__name__)

BPE = "bpe"
_SMALLEST_VOCABULARY = 257  # the bytes, and the end of a document
_SAMPLE_CHARACTERS = 2**27


def suitable_vocab_size(corpus_bytes: int) -> int:
    """Return the power of two nearest to the square root of the corpus size: 1,024 for 1 MB, 32,768 for 1 GB."""
    nearest = 2 ** round(math.log2(max(corpus_bytes, 1)) / 2)
    return min(max(nearest, 512), 32_768)


def train_bpe(
    files: Sequence[Found], reader: Reader, vocab_size: int | None, val_fraction: float
) -> Tokenizer:
    """Train a BPE on `files`, or load it from the cache. It never sees validation text."""
    training = [file for file in files if file.source != VALIDATION]
    if shards := [file.path for file in files if file.holds_ids]:
        raise UserError(f"A BPE is trained on text, and {shards[0]} holds token ids. Name their tokenizer.")
    vocab_size = vocab_size or suitable_vocab_size(sum(file.path.stat().st_size for file in training))
    if vocab_size < _SMALLEST_VOCABULARY:
        raise UserError(
            f"vocab_size={vocab_size} is too small for a BPE. Use {_SMALLEST_VOCABULARY} or more."
        )
    # The split is made in tokens, which do not exist yet, so leave a margin as large as the split itself.
    usable_fraction = 1.0 if len(training) < len(files) else (1 - val_fraction) ** 2

    contents = [(file.source, content_digest(file.path)) for file in training]
    path = cache_path(
        "tokenizers", digest(contents, reader.identity, vocab_size, usable_fraction), "tokenizer.json"
    )
    with writing_to(path.parent, MOVE_CACHE):
        if not path.exists():
            log.info(f"Training a BPE of {vocab_size:,} tokens on the training split.")
            write_whole(path, _fit(_sample(training, reader, usable_fraction), vocab_size).to_str())
    return Tokenizer(BPE, tokenizers.Tokenizer.from_file(str(path)), {"eos_token": END_OF_TEXT})


def _fit(texts: Iterator[str], vocab_size: int) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=vocab_size,
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        special_tokens=[END_OF_TEXT],
        max_token_length=32,
        show_progress=False,
    )
    backend.train_from_iterator(list(texts), trainer)
    return backend


def _sample(files: Sequence[Found], reader: Reader, usable_fraction: float) -> Iterator[str]:
    """Yield the start of each file, in proportion to its size, less the end of each source."""
    corpus_bytes = sum(file.path.stat().st_size for file in files)
    for source in sorted({file.source for file in files}):
        texts: list[str] = []
        for file in files:
            if file.source == source:
                share = file.path.stat().st_size / corpus_bytes
                texts += _first_characters(_texts(file, reader), math.ceil(share * _SAMPLE_CHARACTERS))
        yield from _first_characters(iter(texts), int(usable_fraction * sum(map(len, texts))))


def _texts(file: Found, reader: Reader) -> Iterator[str]:
    if file.kind == "chat":
        chats = reader.chats(file.path, ByteTokenizer().template)
        return (chat.text.replace(END_OF_TEXT, "") for chat in chats if chat)
    return (piece.text for piece in reader.pieces(file.path) if piece)


def _first_characters(texts: Iterator[str], count: int) -> Iterator[str]:
    for text in texts:
        yield text[:count]
        count -= len(text)
        if count <= 0:
            return
