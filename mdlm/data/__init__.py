"""From files to rows. `Files` opens a `Corpus`, and a `SequenceStream` draws each step's rows from it."""

from mdlm.data.corpus import Corpus, random_corpus
from mdlm.data.curriculum import Constant, Curriculum, Phase, Phased
from mdlm.data.files import Files
from mdlm.data.formats import open_shard
from mdlm.data.images import Images
from mdlm.data.source import Source
from mdlm.data.stream import SequenceStream
from mdlm.data.token_source import TokenSource
from mdlm.data.tokenizer import Tokenizer
from mdlm.data.tokenizer_files import load_tokenizer

__all__ = [
    "Constant",
    "Corpus",
    "Curriculum",
    "Files",
    "Images",
    "Phase",
    "Phased",
    "SequenceStream",
    "Source",
    "TokenSource",
    "Tokenizer",
    "load_tokenizer",
    "open_shard",
    "random_corpus",
]
