"""Files that mdlm writes: checking their place before the work starts, atomic writes, and versioned JSON."""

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

import pydantic

from mdlm import __version__
from mdlm.core import secrets
from mdlm.errors import UserError

_HEAD_BYTES = 2**24
_MAX_JSON_BYTES = 64 * 2**20


class NewerFormat(UserError):
    """A later release wrote the file. It is not damaged, and must be left alone."""


def claim(name: str | None, key: str, mark: bytes) -> Path | None:
    """Return the output file that `key` names. An existing file is refused unless it holds `mark`, as ours do."""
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
    """Return what it takes to repeat a command: its config, pinned to the weights and the device that it used."""
    return {
        "settings": secrets.scrub({**config, "checkpoint": str(folder), "device": device}),
        "model_step": step,
        "versions": {"mdlm": __version__, "torch": metadata.version("torch")},
    }


def writable_folder(name: str | Path, key: str) -> Path:
    """Return the folder that `key` names, if it could be created and written. Nothing is left behind."""
    folder = Path(os.path.expanduser(name))  # noqa: PTH111
    fix = "Name a local folder that is writable."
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
    """Turn an OSError into a message that names `key`."""
    try:
        yield
    except OSError as error:
        raise UserError(
            f"{key}={path} cannot be written: {error.strerror or error}. Make room, or name another place."
        ) from None


def write_whole(path: Path, content: str | bytes | Iterable[bytes]) -> None:
    """Write a file atomically: a reader sees the old one or the new one. It is for one writer at a time."""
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


def read_json(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > _MAX_JSON_BYTES:
            raise ValueError("it is over 64 MiB")
        content = json.loads(path.read_bytes())
        if not isinstance(content, dict):
            raise ValueError("it is not a JSON object")
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"{path} cannot be read: {error}. Restore it from a copy.") from None
    return content


def write_versioned(path: Path, kind: str, version: int, content: dict[str, Any]) -> None:
    write_whole(path, json.dumps({"format": kind, "version": version, **content}, indent=2) + "\n")


def read_versioned(path: Path, kind: str, version: int, schema: type = dict) -> Any:
    """Return a JSON file of this kind, and of at most this version, validated as a `schema`."""
    content = read_json(path)
    if content.pop("format", None) != kind:
        raise UserError(f"{path} is not in the {kind} format. Name a folder that mdlm wrote.")
    found = content.pop("version", None)
    if not isinstance(found, int) or found > version:
        raise NewerFormat(
            f"{path} has format version {found}, and this release reads up to {version}. Upgrade mdlm."
        )
    try:
        return pydantic.TypeAdapter(schema).validate_python(content)
    except pydantic.ValidationError as error:
        raise UserError(f"{path} is damaged ({invalid_keys(error)}). Restore it from a copy.") from None


def invalid_keys(error: pydantic.ValidationError) -> str:
    """Describe what pydantic found, without quoting the file's values."""
    return "; ".join(
        f"{'.'.join(map(str, problem['loc']))} {problem['msg'].removeprefix('Input ')}".strip()
        for problem in error.errors()[:4]
    )
