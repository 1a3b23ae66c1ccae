"""Work that is done once and shared by every process that needs it."""

import hashlib
import json
import logging
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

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


def write_whole(path: Path, content: bytes) -> None:
    """A reader sees the old file or the new one, never a part."""
    partial = path.with_name(f".{uuid.uuid4().hex}.part")
    with partial.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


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


def writable_folder(text: str, key: str) -> Path:
    """The folder that `key` names, if it can be made and written. Nothing is left behind."""
    folder, fix = Path(os.path.expanduser(text)), "Name a local folder that is writable."  # noqa: PTH111
    if scheme := re.match(r"\w+://", text):  # the rest of an address may hold a password
        raise UserError(f"{key}={scheme[0]}... is an address. {fix}")
    if not text.strip() or str(folder).startswith("~"):
        raise UserError(f"{key}={text} names no folder. {fix}")
    try:
        if folder.is_file():
            raise UserError(f"{key}={text} is a file. {fix}")
        tempfile.TemporaryFile(dir=_nearest_existing(folder)).close()
    except OSError as error:
        raise UserError(f"{key}={text} cannot be written: {error.strerror}. {fix}") from None
    return folder


def check_room(folder: Path, needed: int, fix: str) -> None:
    if needed > (free := shutil.disk_usage(_nearest_existing(folder)).free):
        raise UserError(
            f"The data needs {needed / 1e9:,.1f} GB, and {folder} has {free / 1e9:,.1f} GB free. {fix}"
        )


def _nearest_existing(folder: Path) -> Path:
    return next(parent for parent in (folder, *folder.absolute().parents) if parent.exists())
