"""Finds the base of an adapter again, and refuses one whose weights have changed."""

import logging
import zlib
from collections.abc import Iterator
from pathlib import Path

import torch

from mdlm.checkpoint import tensors
from mdlm.checkpoint.model import CONFIG, Base, ModelConfig
from mdlm.config.environment import is_reference, restore_references
from mdlm.config.stored import RUN_RECORD
from mdlm.core.hub_client import on_disk
from mdlm.core.secrets import scrub
from mdlm.data.cache import cache_path, cached_file, digest, stamp
from mdlm.errors import UserError
from mdlm.interop.locate import locate

log = logging.getLogger(__name__)

_MOVED = (
    "If it has moved, `mdlm export base=NEW_PLACE` merges it, and `mdlm train init_from=NEW_PLACE` goes on."
)


def describe_base(name: str) -> Base:
    """Return what a run records of the weights that it starts from."""
    path = on_disk(name, "init_from")
    return Base(scrub(str(path.absolute())) if path else name, _weights_digest(locate(name, "init_from")))


def keep_base(name: str, folder: Path, base: Base) -> None:
    """If the base is a run's, link its files in that run's kept/, where training it further does not delete them."""
    if (kept := _kept_place(Path(name).expanduser(), base)) is None or (kept / CONFIG).exists():
        return
    files = [*tensors.weight_files(folder), *folder.glob("tokenizer*.json"), folder / CONFIG]
    try:
        kept.mkdir(parents=True, exist_ok=True)
        for file in files:
            if not (kept / file.name).exists():
                (kept / file.name).hardlink_to(file)
    except OSError as error:
        log.warning(
            f"This run needs the weights of {folder}, which cannot be linked ({error.strerror}). Keep them."
        )


def bases_of(folder: Path, instead: str | None = None) -> list[Path]:
    """Return the folders under the adapter in `folder`, the whole model's first. A whole model has none."""
    if ModelConfig.read(folder).adapter is None:
        return []
    base = find_base(folder, instead)
    return [*bases_of(base, instead), base]


def find_base(folder: Path, instead: str | None = None) -> Path:
    """Return the folder of the weights that the model in `folder` started from. They may now be at `instead`."""
    base = ModelConfig.read(folder).base
    if base is None:
        raise UserError(f"{folder} has no base or reference model. Start a new run from it with init_from.")
    name = base.name
    stored: list[str | Path] = [name, *_moved_places(Path(name), folder)]
    if is_reference(name):  # a file may come from anyone, so a variable's value is never sent to the Hub
        stored = [Path(restore_references({"base": name})["base"]).absolute()]
    problems = []
    places = [*filter(None, [instead]), *stored]
    kept = [each for place in places if (each := _kept_place(Path(place), base)) and each.exists()]
    for place in [*places, *kept]:
        try:
            found = locate(place, "base")
        except UserError as error:
            problems.append(f"which cannot be read: {error}")
            continue
        if _weights_digest(found) == base.digest:
            return found
        problems.insert(0, f"and {place} now holds other weights. Restore the old ones.")
    raise UserError(f"{folder} needs its base model {name}, {problems[0]} {_MOVED}")


def _kept_place(path: Path, base: Base) -> Path | None:
    """`path` may be a run's folder, its model/ or one of its checkpoints."""
    runs = (folder for folder in [path, *path.parents[:2]] if (folder / RUN_RECORD).exists())
    return next((run / "kept" / base.digest for run in runs), None)


def _moved_places(path: Path, folder: Path) -> Iterator[Path]:
    """Yield where `path` may be if it was moved together with `folder`."""
    if path.is_absolute():
        for start in range(1, len(path.parts)):
            places = (parent.joinpath(*path.parts[start:]) for parent in folder.resolve().parents)
            yield from filter(Path.exists, places)


def _weights_digest(folder: Path) -> str:
    """Return a digest of the values alone, so that it is the same however they are cut into files."""
    config = ModelConfig.read(folder)

    def compute() -> str:
        weights = tensors.stream(folder, 2**28)
        checksums = sorted(zlib.crc32(each.flatten().view(torch.uint8).numpy().data) for _, each in weights)
        return digest(checksums, config.base.digest if config.adapter and config.base else None)

    files = tensors.weight_files(folder)
    return cached_file(cache_path("digests", digest("weights", *map(stamp, files))), compute).read_text()
