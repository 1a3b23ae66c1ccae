"""From `data.path` to each step's sequences. `Files.open` shows the whole path:

list the files (listing, remote, selection), read their records (decoding, records, documents, chat), tokenise them
into cached shards (tokenizer, template, tokenise), open the shards (formats, shard) as sources (token_source,
chat_source) and hold out the validation data (holdout). A `SequenceStream` then draws from that `Corpus`.
"""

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
