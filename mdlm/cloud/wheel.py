"""The code that is running, as a wheel. It needs no checkout or build backend, and holds uncommitted edits too."""

import base64
import hashlib
import importlib.metadata
import zipfile
from collections.abc import Iterator
from pathlib import Path

import mdlm
from mdlm.config.command import CONF
from mdlm.errors import UserError

DISTRIBUTION = "mdlm-train"
_TAG = "py3-none-any"


def distribution() -> importlib.metadata.Distribution:
    try:
        return importlib.metadata.distribution(DISTRIBUTION)
    except importlib.metadata.PackageNotFoundError:
        raise UserError(
            "A job takes its requirements from the installed package. Run pip install -e ."
        ) from None


def write_wheel(folder: Path) -> Path:
    """The same code gives the same bytes."""
    installed = distribution()
    name = f"{DISTRIBUTION.replace('-', '_')}-{installed.version}"
    contents = {
        f"{top}/{file.relative_to(source).as_posix()}": file.read_bytes()
        for top, source in (("mdlm", Path(mdlm.__file__).parent), ("mdlm/conf", CONF))
        for file in files_under(source)
    }
    contents[f"{name}.dist-info/METADATA"] = str(installed.read_text("METADATA")).encode()
    about = f"Wheel-Version: 1.0\nGenerator: mdlm\nRoot-Is-Purelib: true\nTag: {_TAG}\n"
    contents[f"{name}.dist-info/WHEEL"] = about.encode()
    lines = [f"{path},sha256={_hash(content)},{len(content)}\n" for path, content in contents.items()]
    contents[f"{name}.dist-info/RECORD"] = "".join([*lines, f"{name}.dist-info/RECORD,,\n"]).encode()
    with zipfile.ZipFile(wheel := folder / f"{name}-{_TAG}.whl", "w") as archive:
        for path, content in contents.items():
            archive.writestr(zipfile.ZipInfo(path), content, zipfile.ZIP_DEFLATED)
    return wheel


def files_under(path: Path) -> Iterator[Path]:
    """Without hidden ones, such as .env and .git, or Python's caches."""
    if path.is_file():
        yield path
    for file in sorted(path.rglob("*")):
        hidden = any(part.startswith((".", "__pycache__")) for part in file.relative_to(path).parts)
        if file.is_file() and not hidden:
            yield file


def _hash(content: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
