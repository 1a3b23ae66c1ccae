"""From what a user gives as `checkpoint=` to the folder of one model."""

import functools
import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

from mdlm.checkpoint import folders
from mdlm.checkpoint.checksums import CHECKSUMS, Checksums, find_damage, finish_replacing, read_checksums
from mdlm.checkpoint.model import CONFIG, ModelConfig
from mdlm.checkpoint.run_record import checkpoints_of
from mdlm.core.hub_client import explained, is_repo_id, on_disk, retried, split_revision
from mdlm.core.outputs import NewerFormat
from mdlm.errors import UserError
from mdlm.interop import foreign, remote, torchdiff, torchdiff_files
from mdlm.interop.llama import Llama

log = logging.getLogger(__name__)

_FOREIGN_FORMATS: list[foreign.Format] = [Llama(), torchdiff.FORMAT]
_SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "vocab.txt", "*.model"]


def locate(name: str | Path, key: str = "checkpoint", verify: bool = True, weights: bool = True) -> Path:
    """A run folder gives its newest weights. A model's folder, a checkpoint's or a Hub repo gives itself.

    Without `verify`, the weights are not read through to check them. Without `weights`, the
    folder may hold only a config and a tokenizer, which spares a download and a conversion.
    """
    local = on_disk(name, key)
    if local:
        with suppress(OSError):  # a folder that is read-only here is then reported as damaged
            finish_replacing(local)
            finish_replacing(local / "model")
    path, on_hub = local or _download(str(name), key, _SMALL_FILES, quiet=True), local is None
    if on_hub or not weights:  # an architecture is refused before its weights are fetched
        outline = foreign.converted(path, [Llama(weights=False)], shelf="outlines")
        if not weights and (outline or ModelConfig.is_in(path)):
            path, on_hub = outline or path, False
    if on_hub and torchdiff_files.is_its_folder(path):
        path = remote.newest_of_torchdiff(str(name))
    elif on_hub:
        path = _download(
            str(name), key, [*_SMALL_FILES, "*.safetensors"], quiet=any(path.glob("*.safetensors"))
        )
    if ours := foreign.converted(path, _FOREIGN_FORMATS):
        return _verified(ours, verify, f"Delete {ours}, and it is converted again.")
    if path.is_file():
        raise UserError(f"{key}={name} is a file. Name the folder that holds it.")
    if (path / CONFIG).is_file():
        if (path / folders.MANIFEST).exists():
            return _verified(path, verify, "Name an earlier checkpoint.")
        return _verified(
            path, verify, f"Copy or export it again. If you changed it on purpose, delete its {CHECKSUMS}."
        )
    final_step = ModelConfig.read(path / "model").step if (path / "model" / CONFIG).is_file() else -1
    for folder in checkpoints_of(path):
        if folders.step_of(folder) <= final_step:
            break
        if not (damage := _damage(folder, verify)):
            return folder
        log.warning(f"Passing over {folder}, which is damaged: {damage}.")
    if final_step < 0:
        inner = next(path.glob("*/run.json"), None)
        example = f", such as {inner.parent}" if inner else ""
        raise UserError(
            f"{key}={name} holds no model: it has no {CONFIG}, no model/ and no whole checkpoint. "
            f"Name a run folder that has saved{example}, or one checkpoint's folder."
        )
    return _verified(
        path / "model", verify, f"`mdlm train run_dir={path}` writes it again from the last checkpoint."
    )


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


def _verified(folder: Path, weights: bool, fix: str) -> Path:
    if damage := _damage(folder, weights):
        raise UserError(f"{folder} is damaged: {damage}. {fix}")
    return folder


def _damage(folder: Path, weights: bool) -> str | None:
    try:
        expected = checksums_of(folder)
    except NewerFormat:
        raise
    except UserError:
        return "its checksums cannot be read"
    names = [name for name in expected if weights or not name.endswith(".safetensors")]
    return find_damage(folder, {name: expected[name] for name in names})


def _download(name: str, key: str, patterns: list[str], quiet: bool) -> Path:
    from huggingface_hub import snapshot_download, utils

    class Bar(utils.tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | ({"disable": True} if quiet else {}))

    with explained(f"{key}={name} does not exist on disk, and", "Check the name."):
        unwanted = ["*/*", "consolidated*"]  # Mistral's repos hold their weights a second time
        repo_id, revision = split_revision(name)
        top = Path(
            snapshot_download(
                repo_id, revision=revision, allow_patterns=patterns, ignore_patterns=unwanted, tqdm_class=Bar
            )
        )
        return top if (top / CONFIG).exists() else remote.newest_checkpoint(name) or top
