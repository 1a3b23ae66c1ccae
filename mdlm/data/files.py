"""The data that `data.path` names."""

import hashlib
import tempfile
from pathlib import Path

import numpy as np

from mdlm.data.corpus import Corpus
from mdlm.data.names import GENERAL
from mdlm.data.shard import MappedArray, Shard
from mdlm.data.tape import Tape
from mdlm.data.token_source import TokenSource
from mdlm.data.tokenizer import Tokenizer
from mdlm.data.tokenizer_files import load_tokenizer
from mdlm.errors import Count, Natural
from mdlm.vocabulary import Vocabulary


class Files:
    def __init__(
        self,
        path: str,
        val_path: str | None = None,
        tokenizer: str | None = None,
        vocab_size: Count | None = None,
        mask_id: Natural | None = None,
    ) -> None:
        self.path, self.val_path, self.tokenizer = path, val_path, tokenizer
        self.vocab_size, self.mask_id = vocab_size, mask_id

    def open(self, inherited: Tokenizer | None = None, download: bool = True) -> Corpus:
        return self._open(inherited, whole=False)

    def open_whole(self, inherited: Tokenizer | None = None) -> Corpus:
        return self._open(inherited, whole=True)

    def _open(self, inherited: Tokenizer | None, whole: bool) -> Corpus:
        tokenizer = load_tokenizer(self.tokenizer) if self.tokenizer else inherited or load_tokenizer("bytes")
        size = self.vocab_size or tokenizer.vocab_size
        vocabulary = Vocabulary(size, size if self.mask_id is None else self.mask_id)

        def read(name: str) -> tuple[TokenSource, str]:
            bundled = Path(__file__).parents[1] / "assets" / "tinyshakespeare.txt"
            text = (bundled if name == "bundled:tinyshakespeare" else Path(name)).read_text("utf-8")
            ids = np.array([*tokenizer.encode(text), tokenizer.eos_id], np.uint32)
            with tempfile.NamedTemporaryFile(suffix=".bin", delete=False) as file:
                file.write(ids.tobytes())
            shard = Shard(MappedArray(Path(file.name), ids.dtype, len(ids)), "text")
            return TokenSource(Tape([shard], vocabulary), len(ids)), hashlib.sha256(ids.tobytes()).hexdigest()

        source, fingerprint = read(self.path)
        train, validation = (source, source) if whole else source.split(0.1)
        if self.val_path and not whole:
            train, validation = source, read(self.val_path)[0]
        return Corpus(
            vocabulary, tokenizer, {GENERAL: train}, {GENERAL: 1.0}, validation, fingerprint, self.path
        )
