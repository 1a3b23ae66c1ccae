"""A folder's files with their checksums: verifying them, and replacing them all or not at all."""

import filecmp
import itertools
import logging
import re
import shutil
import zlib
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import pydantic

from mdlm.core.outputs import read_versioned, sync, write_versioned
from mdlm.errors import UserError

log = logging.getLogger(__name__)

CHECKSUMS = "checksums.json"
_FORMAT, _VERSION = "mdlm-checksums", 1
WEIGHT_FILE = re.compile(r"model(-\d{5})?\.safetensors(\.index\.json)?")
_DRAFT = ".partial"
_THREADS = 4

Checksums = Mapping[str, list[int]]  # relative path: [bytes, CRC-32]


def checksum(file: Path) -> list[int]:
    crc = 0
    block = memoryview(bytearray(2**20))
    with file.open("rb", buffering=0) as stream:
        while size := stream.readinto(block):
            crc = zlib.crc32(block[:size], crc)
        return [stream.tell(), crc]


def find_damage(folder: Path, expected: Checksums) -> str | None:
    """Say what is wrong with the first of these files that differs from what was written."""

    def check(name: str) -> str | None:
        if not (folder / name).is_file():
            return f"{name} is missing"
        return None if checksum(folder / name) == expected[name] else f"{name} differs from what was written"

    with ThreadPoolExecutor(_THREADS) as pool:
        return next(filter(None, pool.map(check, expected)), None)


def read_checksums(folder: Path) -> Checksums:
    """Return nothing for a folder that an earlier release or another program wrote."""
    if not (folder / CHECKSUMS).exists():
        return {}
    content = read_versioned(folder / CHECKSUMS, _FORMAT, _VERSION)
    try:
        files = pydantic.TypeAdapter(dict[str, tuple[int, int]]).validate_python(content.get("files"))
    except pydantic.ValidationError:
        raise UserError(f"{folder / CHECKSUMS} is damaged. Restore it from a copy, or delete it.") from None
    return {name: list(entry) for name, entry in files.items() if Path(name).name == name}


@contextmanager
def replacing(folder: Path, keep_edits: bool = False, unlisted: Collection[str] = ()) -> Iterator[Path]:
    """Yield an empty draft, whose files then take the place of those that were last written to `folder`.

    Until the draft's checksums are written, a failure leaves the old files; after that, `finish_replacing` completes
    the move. Other files stay. One that is edited or in the way is refused, or with `keep_edits` renamed. In a folder
    without checksums, the weights and the `unlisted` names count as ours.
    """
    finish_replacing(folder)
    draft = folder / _DRAFT
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        yield draft
        files = {}
        for file in sorted(draft.iterdir()):
            sync(file)
            files[file.name] = checksum(file)
        for file in _not_ours(folder, draft, unlisted):
            if not keep_edits:
                raise UserError(
                    f"{file} has been edited or added, and would be lost. Move it, or name another output."
                )
            log.warning(f"{file} may hold changes of yours, so it is kept as {set_aside(file, 'old').name}.")
        write_versioned(draft / CHECKSUMS, _FORMAT, _VERSION, {"files": files})
    except BaseException:
        shutil.rmtree(draft, ignore_errors=True)
        raise
    finish_replacing(folder)


def finish_replacing(folder: Path) -> None:
    """Move a complete draft into place. Repeating it is harmless, so readers mend an interrupted move."""
    draft = folder / _DRAFT
    if not (files := read_checksums(draft)):
        return
    for name in _our_names(folder) - files.keys():
        (folder / name).unlink(missing_ok=True)
    # Readers take a folder with a config.json for a model, so that comes after the weights.
    for name in [*sorted(files, key=lambda name: name == "config.json"), CHECKSUMS]:
        with suppress(FileNotFoundError):  # it has been moved already
            shutil.move(draft / name, folder / name)
    shutil.rmtree(draft, ignore_errors=True)
    sync(folder)


def set_aside(path: Path, label: str) -> Path:
    """Rename `path` to the first free one of NAME.label, NAME.label2 and so on."""
    suffixes = itertools.chain([""], itertools.count(2))
    names = (path.with_name(f"{path.name}.{label}{suffix}") for suffix in suffixes)
    return Path(shutil.move(path, next(name for name in names if not name.exists())))


def _our_names(folder: Path) -> set[str]:
    listed = set(read_checksums(folder))
    return listed or {file.name for file in folder.iterdir() if WEIGHT_FILE.fullmatch(file.name)}


def _not_ours(folder: Path, draft: Path, unlisted: Collection[str]) -> list[Path]:
    """Return the files that the move would overwrite or delete, and that are not as we wrote them."""
    written, ours = read_checksums(folder), _our_names(folder)
    found = []
    for name in sorted(ours | {file.name for file in draft.iterdir()}):
        file = folder / name
        if not file.exists() or (not written and name in {*ours, *unlisted}):
            continue
        if file.is_file() and name in written and checksum(file) == written[name]:
            continue
        if not ((draft / name).exists() and filecmp.cmp(file, draft / name, shallow=False)):
            found.append(file)
    return found
