"""Work that is done once and shared by every process that needs it."""

import hashlib
import json
import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

from mdlm.core.outputs import nearest_existing, write_whole
from mdlm.errors import UserError

log = logging.getLogger(__name__)

MOVE_CACHE = "Set MDLM_CACHE to a folder that is writable and has room."
_WORTH_REMEMBERING = 2**22  # bytes


def cache_path(*parts: str) -> Path:
    return Path(os.environ.get("MDLM_CACHE") or "~/.cache/mdlm").expanduser().joinpath(*parts)


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, default=str).encode()).hexdigest()[:24]


def stamp(path: Path) -> str:
    """Changes whenever the file is written, even if its time of modification is set back."""
    status = path.stat()
    return digest(path.resolve(), status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def content_digest(path: Path) -> str:
    """A hash of the file's bytes. A large file is read only once."""
    memo = cache_path("digests", stamp(path)) if path.stat().st_size >= _WORTH_REMEMBERING else None
    if memo and memo.exists():
        return memo.read_text()
    hasher = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(2**20):
            hasher.update(block)
    if memo:
        with writing_to(memo.parent, MOVE_CACHE):
            write_whole(memo, hasher.hexdigest().encode())
    return hasher.hexdigest()


@contextmanager
def writing_to(folder: Path, fix: str) -> Iterator[None]:
    """Make `folder`, and keep other processes out of it meanwhile."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(folder / ".lock")
        try:
            lock.acquire(timeout=10)
        except filelock.Timeout:
            log.info(f"Waiting for another process to finish writing {folder}")
            lock.acquire()
        try:
            yield
        finally:
            lock.release()
    except OSError as error:
        raise UserError(f"Cannot write to {folder}: {error.strerror or error}. {fix}") from None


def check_room(folder: Path, needed: int, fix: str) -> None:
    if needed > (free := shutil.disk_usage(nearest_existing(folder)).free):
        raise UserError(
            f"The data needs {needed / 1e9:,.1f} GB, and {folder} has {free / 1e9:,.1f} GB free. {fix}"
        )
