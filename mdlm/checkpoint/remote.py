"""Where checkpoints lie in a Hub repo, and reading the newest one of any repo."""

import re
from collections.abc import Iterable
from pathlib import Path

from mdlm.checkpoint import folders


def place_of(step: int) -> str:
    return folders.named(Path("checkpoints"), step).as_posix()


def checkpoint_steps(files: Iterable[str]) -> list[int]:
    found = (re.fullmatch(rf"checkpoints/step_(\d{{8,12}})/{folders.MANIFEST}", name) for name in files)
    return [int(match[1]) for match in found if match]


def newest_checkpoint(repo_id: str, whole_state: bool = False) -> Path | None:
    """Its folder in the client's cache. Without `whole_state`, it holds the model alone."""
    from huggingface_hub import HfApi

    api = HfApi()
    commit = api.model_info(repo_id).sha
    if not (steps := checkpoint_steps(api.list_repo_files(repo_id, revision=commit))):
        return None
    place = place_of(max(steps))
    left_out = None if whole_state else f"{place}/*/*"
    top = api.snapshot_download(
        repo_id, revision=commit, allow_patterns=f"{place}/*", ignore_patterns=left_out
    )
    return Path(top) / place
