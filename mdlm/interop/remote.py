"""Downloads a model or a checkpoint from a Hub repo into the client's cache. It does not import torch."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import huggingface_hub

from mdlm.checkpoint import folders
from mdlm.core.hub_client import explained, split_revision
from mdlm.interop import torchdiff_files
from mdlm.interop.torchdiff_files import CONFIG

_SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "vocab.txt", "*.model"]
_UNWANTED = ["*/*", "consolidated*"]  # Mistral's repos hold their weights a second time


def place_of(step: int) -> str:
    """Return a checkpoint's folder in a run's repo."""
    return folders.named(Path("checkpoints"), step).as_posix()


def checkpoint_steps(files: Iterable[str]) -> list[int]:
    found = (re.fullmatch(rf"checkpoints/step_(\d{{8,12}})/{folders.MANIFEST}", name) for name in files)
    return [int(match[1]) for match in found if match]


class Snapshot:
    """A model repo at its present commit, or at that of REPO@REVISION."""

    def __init__(self, name: str) -> None:
        self.id, revision = split_revision(name)
        self.api = huggingface_hub.HfApi()
        self.commit = self.api.model_info(self.id, revision=revision, timeout=30).sha
        self.files = self.api.list_repo_files(self.id, revision=self.commit)

    def checkpoint(self, step: int, whole_state: bool) -> Path:
        """Download a checkpoint. Without `whole_state`, download its model alone."""
        place = place_of(step)
        unwanted = None if whole_state else f"{place}/*/*"
        top = self.api.snapshot_download(
            self.id, revision=self.commit, allow_patterns=f"{place}/*", ignore_patterns=unwanted
        )
        return Path(top) / place

    def torchdiff_weights(self, file: str) -> Path:
        if CONFIG in self.files:  # lands in the same snapshot as the weights
            self.api.hf_hub_download(self.id, CONFIG, revision=self.commit)
        return Path(self.api.hf_hub_download(self.id, file, revision=self.commit))


def download(name: str, key: str, weights: bool, quiet: bool = True) -> Path:
    """Download the model at a repo's root, or the newest checkpoint of a run that has not finished."""
    from huggingface_hub.utils import tqdm

    class HiddenBar(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"disable": True})

    repo_id, revision = split_revision(name)
    with explained(f"{key}={name} does not exist on disk, and", "Check the name."):
        top = huggingface_hub.snapshot_download(
            repo_id,
            revision=revision,
            allow_patterns=[*_SMALL_FILES, "*.safetensors"] if weights else _SMALL_FILES,
            ignore_patterns=_UNWANTED,
            tqdm_class=HiddenBar if quiet else tqdm,
        )
        if Path(top, CONFIG).exists():
            return Path(top)
        return newest_checkpoint(name) or Path(top)


def newest_checkpoint(name: str, whole_state: bool = False) -> Path | None:
    repo = Snapshot(name)
    steps = checkpoint_steps(repo.files)
    return repo.checkpoint(max(steps), whole_state) if steps else None


def newest_of_torchdiff(name: str) -> Path:
    """Download TorchDiff's latest weights. The repo's listing decides, since the cache may hold earlier ones."""
    with explained(name, "Check the name."):
        repo = Snapshot(name)
        fix = f"Fetch one, and name it: hf download {name} {CONFIG} FILE --local-dir FOLDER"
        return repo.torchdiff_weights(torchdiff_files.latest(repo.files, name, fix))


def is_torchdiffs(name: str) -> bool:
    """Return whether TorchDiff wrote a path or a repo. `locate` must have seen it, so that its config is cached."""
    if (path := Path(name).expanduser()).exists():
        return torchdiff_files.weights_at(path) is not None
    repo_id, revision = split_revision(name)
    config = huggingface_hub.try_to_load_from_cache(repo_id, CONFIG, revision=revision)
    return isinstance(config, str) and torchdiff_files.is_its_folder(Path(config).parent)
