"""Slow work that is done once: cached, locked against other processes, and shown in a progress bar."""

import hashlib
import json
import logging
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from rich.progress import track

from mdlm.core import console
from mdlm.core.locks import try_lock
from mdlm.core.outputs import nearest_existing, write_whole
from mdlm.errors import UserError

log = logging.getLogger(__name__)

MOVE_CACHE = "Set MDLM_CACHE to a folder that is writable and has room."
_LARGE_FILE = 2**22  # bytes


def cache_path(*parts: str) -> Path:
    return Path(os.environ.get("MDLM_CACHE") or "~/.cache/mdlm").expanduser().joinpath(*parts)


def cached_file(path: Path, make: Callable[[], str | bytes]) -> Path:
    """Write what `make` returns to `path`, unless some process has done so."""
    with writing_to(path.parent):
        if not path.exists():
            write_whole(path, make())
    return path


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, default=str).encode()).hexdigest()[:24]


def stamp(path: Path) -> str:
    """Return a digest that changes whenever the file is written, even if its time of modification is set back."""
    status = path.stat()
    return digest(path.resolve(), status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def content_digest(path: Path) -> str:
    """Return the SHA-256 of a file. That of a large file is cached."""

    def compute() -> str:
        hasher = hashlib.sha256()
        with path.open("rb") as file:
            while block := file.read(2**20):
                hasher.update(block)
        return hasher.hexdigest()

    if path.stat().st_size < _LARGE_FILE:
        return compute()
    return cached_file(cache_path("digests", stamp(path)), compute).read_text()


@contextmanager
def writing_to(folder: Path, fix: str = MOVE_CACHE) -> Iterator[None]:
    """Make `folder`, and lock it against other processes."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with ExitStack() as held:
            if not try_lock(folder / ".lock", held, timeout=10):
                log.info(f"Waiting for another process to finish writing {folder}")
                try_lock(folder / ".lock", held, timeout=-1)
            yield
    except OSError as error:
        raise UserError(f"Cannot write to {folder}: {error.strerror or error}. {fix}") from None


def check_room(folder: Path, needed: int, fix: str = MOVE_CACHE) -> None:
    if needed > (free := shutil.disk_usage(nearest_existing(folder)).free):
        raise UserError(f"The data needs {needed / 1e9:,.1f} GB, and {folder} has {free / 1e9:,.1f}. {fix}")


def progress(items: Iterable, label: str, total: int) -> Iterable:
    is_shown = console.out.is_terminal and log.isEnabledFor(logging.INFO)
    return track(items, label, total, console=console.out, transient=True) if is_shown else items
