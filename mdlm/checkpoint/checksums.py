"""The checksums of a model's folder: verifying its files, and replacing them all or not at all."""

import itertools
import logging
import re
import shutil
import zlib
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from mdlm.core.outputs import read_versioned, sync, write_versioned

log = logging.getLogger(__name__)

CHECKSUMS = "checksums.json"
WEIGHT_FILE = re.compile(r"model(-\d{5})?\.safetensors(\.index\.json)?")
_FORMAT = ("mdlm-checksums", 1)
_DRAFT = ".partial"
_THREADS = 4

Checksum = tuple[int, int]  # a file's size and CRC-32
Checksums = Mapping[str, Checksum]  # by relative path


@dataclass
class _Stored:
    files: dict[str, Checksum]


def checksum(file: Path) -> Checksum:
    crc = 0
    block = memoryview(bytearray(2**20))
    with file.open("rb", buffering=0) as stream:
        while size := stream.readinto(block):
            crc = zlib.crc32(block[:size], crc)
        return stream.tell(), crc


def find_damage(folder: Path, expected: Checksums) -> str | None:
    """Describe the first file that is missing or fails its checksum."""

    def check(name: str) -> str | None:
        if not (folder / name).is_file():
            return f"{name} is missing"
        return None if checksum(folder / name) == expected[name] else f"{name} differs from what was written"

    with ThreadPoolExecutor(_THREADS) as pool:
        return next(filter(None, pool.map(check, expected)), None)


def read_checksums(folder: Path) -> Checksums:
    """Return the folder's checksums. Release 0.1.0 and other programs wrote none."""
    if not (folder / CHECKSUMS).exists():
        return {}
    files = read_versioned(folder / CHECKSUMS, *_FORMAT, _Stored).files
    return {name: entry for name, entry in files.items() if Path(name).name == name}


@contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """Yield an empty draft folder, whose files then replace those that were last written to `folder`.

    Writing the draft's checksums commits it. Before that, a failure leaves the old files; after it, `finish_replacing`
    completes the move. A file in the way that is not as we wrote it is kept as NAME.old.
    """
    finish_replacing(folder)
    draft = folder / _DRAFT
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        yield draft
        old = read_checksums(folder)
        new = {}
        for file in sorted(draft.iterdir()):
            sync(file)
            new[file.name] = checksum(file)
        for file in sorted(folder.iterdir()):
            is_in_the_way = file.name in new or file.name in old or WEIGHT_FILE.fullmatch(file.name)
            ours = (old.get(file.name), new.get(file.name))
            if is_in_the_way and not (file.is_file() and checksum(file) in ours):
                kept = set_aside(file, "old")
                log.warning(f"{file} may hold changes of yours, so it is kept as {kept.name}.")
        write_versioned(draft / CHECKSUMS, *_FORMAT, {"files": new})
    except BaseException:
        shutil.rmtree(draft, ignore_errors=True)
        raise
    finish_replacing(folder)


def finish_replacing(folder: Path) -> None:
    """Move a committed draft into place. Repeating this is harmless, so readers mend an interrupted move."""
    draft = folder / _DRAFT
    if not (new := read_checksums(draft)):
        return
    for name in read_checksums(folder).keys() - new.keys():
        (folder / name).unlink(missing_ok=True)
    # Readers take a folder with a config.json for a model, so that comes after the weights.
    for name in [*sorted(new, key=lambda name: name == "config.json"), CHECKSUMS]:
        with suppress(FileNotFoundError):  # it has been moved already
            shutil.move(draft / name, folder / name)
    shutil.rmtree(draft, ignore_errors=True)
    sync(folder)


def set_aside(path: Path, label: str) -> Path:
    """Rename `path` to the first free one of NAME.label, NAME.label2 and so on."""
    suffixes = itertools.chain([""], itertools.count(2))
    names = (path.with_name(f"{path.name}.{label}{suffix}") for suffix in suffixes)
    return Path(shutil.move(path, next(name for name in names if not name.exists())))
