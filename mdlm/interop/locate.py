"""From the name that a user gives as `checkpoint=`, `init_from=` or `resume_from=` to a folder in our format."""

import functools
import logging
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from mdlm import __version__
from mdlm.checkpoint import folders
from mdlm.checkpoint.checksums import (
    CHECKSUMS,
    Checksums,
    find_damage,
    finish_replacing,
    read_checksums,
    replacing,
)
from mdlm.checkpoint.model import CONFIG, ModelConfig
from mdlm.checkpoint.run_record import checkpoints_of
from mdlm.core.hub_client import is_repo_id, on_disk, retried, split_revision
from mdlm.core.outputs import NewerFormat
from mdlm.data.cache import MOVE_CACHE, cache_path, digest, stamp, writing_to
from mdlm.errors import UserError
from mdlm.interop import huggingface, remote, torchdiff, torchdiff_files

log = logging.getLogger(__name__)

_CONVERSION = 2  # raise it when the same model would be converted to other files


def locate(name: str | Path, key: str = "checkpoint", verify: bool = True, weights: bool = True) -> Path:
    """Return the folder of one model. A run gives its newest weights, and another program's model is converted.

    Without `verify`, the weights' checksums are not checked. Without `weights`, the folder may hold only a config and
    a tokenizer, which spares a download and a conversion.
    """
    if path := on_disk(name, key):
        with suppress(OSError):  # a read-only folder is then reported as damaged
            finish_replacing(path)
            finish_replacing(path / "model")
    else:
        path = _download(str(name), key, weights)

    if converted := _converted(path, weights):
        return _verified(converted, verify, f"Delete {converted}, and it is converted again.")
    if path.is_file():
        raise UserError(f"{key}={name} is a file. Name the folder that holds it.")
    if (path / folders.MANIFEST).exists() or folders.is_unfinished(path):
        return _verified(path, verify, "Name an earlier checkpoint.")
    if (path / CONFIG).is_file():
        fix = f"Copy or export it again. If you changed it on purpose, delete its {CHECKSUMS}."
        return _verified(path, verify, fix)
    if (path / "adapter_config.json").is_file():
        raise UserError(
            f"{key}={name} is an adapter in PEFT's format. Name the run that it was exported from, or merge it into "
            "its base with peft's merge_and_unload and save that."
        )
    if newest := _newest_of_run(path, verify):
        return newest
    inner_run = next(path.glob("*/run.json"), None)
    example = f", such as {inner_run.parent}" if inner_run else ""
    raise UserError(
        f"{key}={name} holds no model: it has no {CONFIG}, no model/ and no whole checkpoint. "
        f"Name a run folder that has saved{example}, or one checkpoint's folder."
    )


def checkpoints_in(name: str) -> list[Path]:
    """Return the checkpoints that `resume_from` names, newest first."""
    path = Path(name).expanduser()
    if not path.exists() and is_repo_id(split_revision(name)[0]):
        download = functools.partial(remote.newest_checkpoint, name, whole_state=True)
        path = retried(f"Downloading resume_from={name}", download) or path
    found = [path] if (path / folders.MANIFEST).exists() else checkpoints_of(path)
    if not found:
        raise UserError(
            f"resume_from={name} holds no checkpoint. Name a run folder or one checkpoint's folder; "
            "for weights alone, use init_from."
        )
    return found


def checksums_of(folder: Path) -> Checksums:
    """Return the checksums of the files from which the model in `folder` is loaded."""
    if (folder / folders.MANIFEST).exists():
        return {name: entry for name, entry in folders.Manifest.read(folder).files.items() if "/" not in name}

    def is_verified(name: str, size: int) -> bool:
        if name in (CONFIG, "tokenizer_config.json") and (folder / name).exists():
            # People edit these two, which changes their size. Damage that does so breaks their JSON.
            return (folder / name).stat().st_size == size
        return name == CONFIG or name.startswith("tokenizer") or name.endswith(".safetensors")

    return {name: entry for name, entry in read_checksums(folder).items() if is_verified(name, entry[0])}


def _download(name: str, key: str, weights: bool) -> Path:
    folder = remote.download(name, key, weights=False)
    if torchdiff_files.is_its_folder(folder):
        return remote.newest_of_torchdiff(name)
    if not weights:
        return folder
    _converted(folder, weights=False)  # refuses an architecture before its weights are downloaded
    return remote.download(name, key, weights=True, quiet=any(folder.glob("*.safetensors")))


def _converted(path: Path, weights: bool) -> Path | None:
    """Return the cached conversion of another program's model, or None if `path` is not one."""
    convert: Callable[[Path, Path], None]
    if sources := huggingface.source_files(path):
        convert = functools.partial(huggingface.convert, weights=weights)
        shelf = "models" if weights else "outlines"
    elif sources := torchdiff.source_files(path):
        convert = torchdiff.convert
        shelf = "models"
    else:
        return None
    folder = cache_path(shelf, digest(__version__, _CONVERSION, *map(stamp, sources)), "model")
    with writing_to(folder.parent, MOVE_CACHE):
        finish_replacing(folder)
        if not (folder / CHECKSUMS).exists():
            with replacing(folder) as draft:
                convert(path, draft)
    return folder


def _newest_of_run(run: Path, verify: bool) -> Path | None:
    """Return the run's final model, unless it has a later checkpoint that is whole."""
    final = run / "model"
    final_step = ModelConfig.read(final).step if (final / CONFIG).is_file() else -1
    for folder in checkpoints_of(run):
        if folders.step_of(folder) <= final_step:
            break
        if not (damage := _damage(folder, verify)):
            return folder
        log.warning(f"Passing over {folder}, which is damaged: {damage}.")
    if final_step < 0:
        return None
    return _verified(final, verify, f"`mdlm train run_dir={run}` writes it again from the last checkpoint.")


def _verified(folder: Path, weights: bool, fix: str) -> Path:
    if damage := _damage(folder, weights):
        raise UserError(f"{folder} is damaged: {damage}. {fix}")
    return folder


def _damage(folder: Path, weights: bool) -> str | None:
    if folders.is_unfinished(folder):
        return "its save did not finish"
    try:
        expected = checksums_of(folder)
    except NewerFormat:
        raise
    except UserError:
        return "its checksums cannot be read"
    names = [name for name in expected if weights or not name.endswith(".safetensors")]
    return find_damage(folder, {name: expected[name] for name in names})
