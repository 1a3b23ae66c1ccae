"""Where checkpoints lie in a Hub repo, a run's or TorchDiff's, and fetching one into the client's cache."""

import re
from collections.abc import Iterable
from pathlib import Path

from mdlm.checkpoint import folders
from mdlm.core.hub_client import explained, split_revision
from mdlm.interop import torchdiff_files
from mdlm.interop.torchdiff_files import CONFIG


def place_of(step: int) -> str:
    return folders.named(Path("checkpoints"), step).as_posix()


def checkpoint_steps(files: Iterable[str]) -> list[int]:
    found = (re.fullmatch(rf"checkpoints/step_(\d{{8,12}})/{folders.MANIFEST}", name) for name in files)
    return [int(match[1]) for match in found if match]


class Snapshot:
    """Any model repo, at its present commit or that of REPO@REVISION."""

    def __init__(self, name: str) -> None:
        from huggingface_hub import HfApi

        self.id, revision = split_revision(name)
        self.api = HfApi()
        self.commit = self.api.model_info(self.id, revision=revision, timeout=30).sha
        self.files = self.api.list_repo_files(self.id, revision=self.commit)

    def checkpoint(self, step: int, whole_state: bool) -> Path:
        """Without `whole_state`, the folder holds the model alone."""
        place = place_of(step)
        left_out = None if whole_state else f"{place}/*/*"
        top = self.api.snapshot_download(
            self.id, revision=self.commit, allow_patterns=f"{place}/*", ignore_patterns=left_out
        )
        return Path(top) / place

    def torchdiff_weights(self, file: str) -> Path:
        if CONFIG in self.files:  # lands in the same snapshot as the weights
            self.api.hf_hub_download(self.id, CONFIG, revision=self.commit)
        return Path(self.api.hf_hub_download(self.id, file, revision=self.commit))


def newest_checkpoint(repo_id: str, whole_state: bool = False) -> Path | None:
    repo = Snapshot(repo_id)
    steps = checkpoint_steps(repo.files)
    return repo.checkpoint(max(steps), whole_state) if steps else None


def newest_of_torchdiff(repo_id: str) -> Path:
    """Chosen among the repo's files, since the cache may hold only an earlier one."""
    with explained(repo_id, "Check the name."):
        repo = Snapshot(repo_id)
        fetch = f"Fetch one, and name it: hf download {repo_id} {CONFIG} FILE --local-dir FOLDER"
        return repo.torchdiff_weights(torchdiff_files.latest(repo.files, repo_id, fetch))


def is_torchdiffs(name: str) -> bool:
    """Of a path or a repo that `locate` has accepted, and whose config.json is therefore here."""
    from huggingface_hub import try_to_load_from_cache

    if (path := Path(name).expanduser()).exists():
        return torchdiff_files.weights_at(path) is not None
    repo_id, revision = split_revision(name)
    config = try_to_load_from_cache(repo_id, CONFIG, revision=revision)
    return isinstance(config, str) and torchdiff_files.is_its_folder(Path(config).parent)
