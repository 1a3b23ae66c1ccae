"""Files that commands write: checked before the work starts, and stamped with its settings."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path
from typing import Any

from mdlm import __version__
from mdlm.errors import UserError

_HEAD_BYTES = 2**24


def claim(name: str | None, key: str, mark: bytes) -> Path | None:
    """Make sure that `name` can be written. A file is replaced only if it holds `mark`, as our own do."""
    if name is None:
        return None
    path = Path(name).expanduser()
    try:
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
            check_writable(path, key)
            path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"{key}={name} cannot be written: {error.strerror}. Name another place.") from None
    return path


def provenance(config: dict[str, Any], folder: Path, step: int, device: str) -> dict[str, Any]:
    """`settings` is the command's whole config, pinned to the weights and the device that it resolved to."""
    return {
        "settings": {**config, "checkpoint": str(folder), "device": device},
        "model_step": step,
        "versions": {"mdlm": __version__, "torch": metadata.version("torch")},
    }


def check_writable(folder: Path, key: str) -> None:
    """Make sure that files can be written in `folder`, without making it."""
    with writing(folder, key):
        nearest = next(place for place in (folder, *folder.absolute().parents) if os.path.lexists(place))
        tempfile.TemporaryFile(dir=nearest).close()


@contextmanager
def writing(path: Path, key: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(
            f"{key}={path} cannot be written: {error.strerror or error}. Make room, or name another place."
        ) from None
