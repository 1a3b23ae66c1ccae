"""From what a user gives as `checkpoint=` to the folder of one model."""

import logging
from pathlib import Path
from typing import Any

from mdlm.checkpoint import folders, foreign, remote, torchdiff, torchdiff_files
from mdlm.checkpoint.files import NewerFormat
from mdlm.checkpoint.llama import Llama
from mdlm.checkpoint.model import CONFIG, ModelConfig
from mdlm.checkpoint.names import on_disk
from mdlm.errors import UserError
from mdlm.hub_client import explained

log = logging.getLogger(__name__)

_FOREIGN_FORMATS: list[foreign.Format] = [Llama(), torchdiff.FORMAT]
_SMALL_FILES = ["*.json", "*.jinja", "merges.txt"]


def locate(name: str | Path, key: str = "checkpoint", verify: bool = True, weights: bool = True) -> Path:
    """A run folder gives its newest weights. A model's folder, a checkpoint's or a Hub repo gives itself.

    Without `verify`, a checkpoint's weights are not read through to check them. Without `weights`, the
    folder may hold only a config and a tokenizer, which spares a download and a conversion.
    """
    local = on_disk(name, key)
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
        return ours
    if path.is_file():
        raise UserError(f"{key}={name} is a file. Name the folder that holds it.")
    if (path / CONFIG).is_file():
        if (path / folders.MANIFEST).exists() and (damage := _damage(path, verify)):
            raise UserError(f"{key}={name} is damaged: {damage}. Name an earlier checkpoint.")
        return path
    final_step = ModelConfig.read(path / "model").step if (path / "model" / CONFIG).is_file() else -1
    for folder in folders.finished(checkpoints_of(path)):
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
    return path / "model"


def checkpoints_of(run: Path) -> Path:
    """Where a run keeps its checkpoints. `run` may be that folder itself."""
    for folder in (run / "checkpoints", run):
        if folders.finished(folder):
            return folder
    return folders.last_saved_in(run) or run / "checkpoints"


def _damage(folder: Path, weights: bool) -> str | None:
    try:
        manifest = folders.Manifest.read(folder)
    except NewerFormat:
        raise
    except UserError:
        return f"{folders.MANIFEST} cannot be read"
    names = [
        name for name in manifest.files if "/" not in name and (weights or not name.endswith(".safetensors"))
    ]
    return manifest.damage(folder, names)


def _download(name: str, key: str, patterns: list[str], quiet: bool) -> Path:
    from huggingface_hub import snapshot_download, utils

    class Bar(utils.tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | ({"disable": True} if quiet else {}))

    with explained(f"{key}={name} does not exist on disk, and", "Check the name."):
        unwanted = ["*/*", "consolidated*"]  # Mistral's repos hold their weights a second time
        top = Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns=unwanted, tqdm_class=Bar))
        return top if (top / CONFIG).exists() else remote.newest_checkpoint(name) or top
