"""JSON that carries a format version."""

import json
from pathlib import Path
from typing import Any

from mdlm.core.outputs import write_whole
from mdlm.errors import UserError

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
