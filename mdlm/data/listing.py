"""Lists the files of a local path or of an archive."""

import functools
import glob
import os
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from mdlm.data.cache import cache_path, check_room, content_digest, writing_to
from mdlm.data.decoding import content_suffix, first_bytes, open_bytes
from mdlm.errors import UserError, did_you_mean

ARCHIVE_SUFFIXES = (".zip", ".tar", ".tgz")
PLACES = "Name a file, a folder, a glob, a Hub dataset as OWNER/NAME, or an address such as s3://BUCKET/PATH."
_BUNDLED = {"bundled:tinyshakespeare": Path(__file__).resolve().parents[1] / "assets" / "tinyshakespeare.txt"}
_HIDDEN = (".", "__MACOSX", "__pycache__", "lost+found")
# A folder that has all the files of one line is a run, a sweep, a checkpoint, a model or a report.
_OUTPUTS = (
    ("run.json", "config.yaml"),
    ("multirun.yaml",),
    *((name, "config.json") for name in ("checkpoint.json", "checksums.json", "model.safetensors")),
    ("report.md", "results.csv", "runs.csv"),
)


@dataclass(frozen=True)
class Listing:
    """The files of one place. `fetch` brings those of a remote place under `root`."""

    origin: str  # the key and its value, for messages
    root: Path
    names: list[str]  # below the root, with forward slashes, sorted
    alone: bool = False  # one file, named outright
    whole: bool = False  # all of the root, not a pattern within it
    remote_sizes: Mapping[str, int] = field(default_factory=dict)  # also of the files outside the pattern
    fetch: Callable[[Sequence[str]], None] = lambda names: None

    def size(self, name: str) -> int:
        if self.remote_sizes:
            return self.remote_sizes.get(name, 0)
        return (self.root / name).stat().st_size if (self.root / name).exists() else 0


def list_local(text: str, key: str) -> Listing:
    origin = f"{key}={text}"
    if not text.strip():
        raise UserError(f"{key} is empty. {PLACES}")
    if text.startswith("bundled:") and text not in _BUNDLED:
        raise UserError(f"{origin} is not bundled. {did_you_mean(text, _BUNDLED)}")
    path = _BUNDLED.get(text) or Path(os.path.expanduser(text))  # noqa: PTH111 (Path's raises for unknown users)
    try:
        if path.is_dir():
            return Listing(origin, path, _names_below(path, [path]), whole=True)
        # Megatron names a pair by its prefix, and people name it by either file.
        pair = Path(f"{str(path).removesuffix('.idx')}.bin")
        if pair.with_suffix(".idx").is_file() and pair.is_file():
            path = pair
        if path.is_file():
            return Listing(origin, path.parent, [path.name], alone=True)
        if path.exists():
            raise UserError(f"{origin} is a pipe or a device. Save the data to a file, and name that.")
        if not is_pattern(text):
            near = did_you_mean(str(path), map(str, path.parent.glob("*")))
            raise UserError(f"{origin} does not exist. {near if near.startswith('Did') else PLACES}")
        root = next(parent for parent in path.parents if not is_pattern(str(parent)) or parent.is_dir())
        matches = glob.glob(str(path.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207
        return Listing(origin, root, _names_below(root, [root / match for match in matches]))
    except OSError as error:
        raise UserError(f"{origin} cannot be read: {error}. Check the path and its permissions.") from None


def list_archive(archive: Path, origin: str) -> Listing:
    """List an archive's files, which are unpacked into the cache once."""
    first_bytes(archive)
    folder = cache_path("archives", content_digest(archive)[:24], "files")
    with writing_to(folder.parent):
        if not folder.exists():
            draft = folder.with_name("draft")
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir()
            _extract(archive, draft)
            draft.rename(folder)
    inside = [child for child in folder.iterdir() if not is_hidden(child.name)]
    if len(inside) == 1 and inside[0].is_dir():
        folder = inside[0]  # the folder that was packed
    return Listing(origin, folder, _names_below(folder, [folder]), whole=True)


def is_archive(name: str | Path) -> bool:
    return content_suffix(name) in ARCHIVE_SUFFIXES


def is_pattern(text: str) -> bool:
    return any(character in text for character in "*?[")


def is_hidden(name: str) -> bool:
    return any(part.startswith(_HIDDEN) for part in name.split("/"))


def _extract(archive: Path, folder: Path) -> None:
    try:
        if content_suffix(archive) == ".zip":
            with zipfile.ZipFile(archive) as zipped:
                check_room(folder, sum(member.file_size for member in zipped.infolist()))
                zipped.extractall(folder)
        else:
            with open_bytes(archive) as file, tarfile.open(fileobj=file, mode="r|") as tar:
                tar.extractall(folder, filter="data")
    except (zipfile.BadZipFile, tarfile.TarError, zlib.error, EOFError, RuntimeError) as error:
        raise UserError(f"{archive} cannot be unpacked: {error}. Copy it again, or unpack it.") from None


def _names_below(root: Path, places: Sequence[Path]) -> list[str]:
    """Return the files in or at `places`, less what mdlm has written there. Links are followed, but not in circles."""

    @functools.cache
    def is_output(folder: Path) -> bool:
        if folder == root:
            return False
        is_marked = any(all((folder / name).exists() for name in marks) for marks in _OUTPUTS)
        return is_marked or folder.absolute() == cache_path().absolute() or is_output(folder.parent)

    def walk(path: Path, above: tuple[Path, ...] = ()) -> Iterator[str]:
        if not path.is_dir():
            if not is_output(path.parent):
                yield path.relative_to(root).as_posix()
        elif (real := path.resolve()) not in above and not is_output(path):
            for child in path.iterdir():
                if not is_hidden(child.name):
                    yield from walk(child, (*above, real))

    return sorted({name for place in places for name in walk(place)})
