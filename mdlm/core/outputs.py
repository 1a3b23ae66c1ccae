"""Files that commands write: checked before the work starts, stamped with its settings, and written whole."""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from mdlm import __version__
from mdlm.core import secrets
from mdlm.errors import UserError

_HEAD_BYTES = 2**24


def claim(name: str | None, key: str, mark: bytes) -> Path | None:
    """Make sure that `name` can be written. A file is replaced only if it holds `mark`, as our own do."""
    if name is None:
        return None
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path's raises for unknown users)
    with writing(path, key):
        if path.is_dir() or name.endswith(os.sep):
            raise UserError(f"{key}={name} is a folder. Name a file in it.")
        if path.is_file():
            with path.open("r+b") as file:
                head = file.read(_HEAD_BYTES)
            if head and mark not in head:
                raise UserError(
                    f"{key}={name} exists and is not an earlier result of this command. "
                    "Name another file, or delete that one."
                )
        elif not path.exists():  # what is left is a device or a pipe, such as /dev/stdout
            writable_folder(name, key)
            path.parent.mkdir(parents=True, exist_ok=True)
    return path


def provenance(config: dict[str, Any], folder: Path, step: int, device: str) -> dict[str, Any]:
    """`settings` is the command's whole config, pinned to the weights and the device that it resolved to."""
    return {
        "settings": secrets.scrub({**config, "checkpoint": str(folder), "device": device}),
        "model_step": step,
        "versions": {"mdlm": __version__, "torch": metadata.version("torch")},
    }


def writable_folder(name: str | Path, key: str) -> Path:
    """The folder that `key` names, if it can be made and written. Nothing is left behind."""
    folder, fix = Path(os.path.expanduser(name)), "Name a local folder that is writable."  # noqa: PTH111
    if scheme := re.match(r"\w+://", str(name)):  # the rest of an address may hold a password
        raise UserError(f"{key}={scheme[0]}... is an address. {fix}")
    if not str(name).strip() or str(folder).startswith("~"):
        raise UserError(f"{key}={name} names no folder. {fix}")
    with writing(folder, key):
        tempfile.TemporaryFile(dir=nearest_existing(folder)).close()
    return folder


def nearest_existing(path: Path) -> Path:
    return next(place for place in (path, *path.absolute().parents) if os.path.lexists(place))


@contextmanager
def writing(path: Path, key: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(
            f"{key}={path} cannot be written: {error.strerror or error}. Make room, or name another place."
        ) from None


def write_whole(path: Path, content: str | bytes | Iterable[bytes]) -> None:
    """A reader sees the old file or the new one, never a part. It is for one writer at a time."""
    data = content.encode() if isinstance(content, str) else content
    partial = path.with_name(f".{path.name}.partial")
    with partial.open("wb") as file:
        file.writelines([data] if isinstance(data, bytes) else data)
        file.flush()
        os.fsync(file.fileno())
    try:
        partial.replace(path)
    except OSError:  # a mounted bucket cannot rename, but shows a file only once it is closed
        shutil.copyfile(partial, path)
        partial.unlink()


def sync(path: Path) -> None:
    """Make a file, or a folder's renames, survive a power cut, where the file system can."""
    with suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


_MAX_JSON_BYTES = 64 * 2**20


def write_versioned(path: Path, kind: str, version: int, content: dict[str, Any]) -> None:
    write_whole(path, json.dumps({"format": kind, "version": version, **content}, indent=2) + "\n")


def read_versioned(path: Path, kind: str, version: int) -> dict[str, Any]:
    try:
        if path.stat().st_size > _MAX_JSON_BYTES:
            raise ValueError("it is over 64 MiB")
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"{path} cannot be read: {error}. Restore it from a copy.") from None
    if not isinstance(content, dict) or content.pop("format", None) != kind:
        raise UserError(f"{path} is not in the {kind} format. Name a folder that mdlm wrote.")
    found = content.pop("version", None)
    if not isinstance(found, int) or found > version:
        raise NewerFormat(
            f"{path} has format version {found}, and this release reads up to {version}. Upgrade mdlm."
        )
    return content


class NewerFormat(UserError):
    """Not damage: the file must be left alone."""
