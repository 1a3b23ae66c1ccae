"""Models that other programs stored. Each is converted once, into the cache, and is then one of our own."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from mdlm import __version__
from mdlm.checkpoint.checksums import CHECKSUMS, finish_replacing, replacing
from mdlm.data.cache import MOVE_CACHE, cache_path, digest, stamp, writing_to


class Format(Protocol):
    def files(self, path: Path) -> Sequence[Path]:
        """All that the conversion of this file or folder depends on; nothing if it is of another format."""

    def convert(self, path: Path, folder: Path) -> None:
        """Write the model's config.json, tokenizer and weights into the empty `folder`."""


def converted(path: Path, formats: Sequence[Format], shelf: str = "models") -> Path | None:
    """The folder that holds `path` as a model of ours, if one of `formats` knows it."""
    for kind in formats:
        if files := kind.files(path):
            folder = cache_path(shelf, digest(__version__, *map(stamp, files)), "model")
            with writing_to(folder.parent, MOVE_CACHE):
                finish_replacing(folder)
                if not (folder / CHECKSUMS).exists():
                    with replacing(folder) as draft:
                        kind.convert(path, draft)
            return folder
    return None
