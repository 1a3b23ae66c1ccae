"""Datasets on the Hugging Face Hub."""

import fnmatch
import json
import logging
import os
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from mdlm.core.hub_client import Unreachable, explained, is_repo_id
from mdlm.core.outputs import write_whole
from mdlm.data.cache import MOVE_CACHE, cache_path, check_room, digest, writing_to
from mdlm.data.decoding import content_suffix
from mdlm.data.listing import Listing, is_hidden
from mdlm.data.progress import progress
from mdlm.errors import UserError

log = logging.getLogger(__name__)

PARALLEL_DOWNLOADS = 8
_PREFIX = re.compile(r"hf://(?!buckets/)|(https?://)?(www\.)?(huggingface|hf)\.co/")
_ADDRESS = re.compile(
    rf"(({_PREFIX.pattern})datasets/|(?!\w+://))(?P<repo>[\w.-]+/[\w.-]+)"
    r"((@|/tree/|/blob/|/resolve/)(?P<revision>refs/\w+/\w+|[^/?]+))?(/(?P<pattern>.*?))?(\?download=true)?"
)


def on_hub(path: str) -> bool:
    """A bare OWNER/NAME counts, unless OWNER is a local folder or NAME is that of a file."""
    if _PREFIX.match(path):
        return True
    repo = path.partition("@")[0]
    is_local = os.path.lexists(repo.partition("/")[0]) or content_suffix(repo).lstrip(".").isalpha()
    return is_repo_id(repo) and not is_local


def is_bare_name(path: str) -> bool:
    """Say whether `path` is an OWNER/NAME, which may as well be a mistyped local path."""
    return on_hub(path) and not _PREFIX.match(path)


def parse_address(address: str, key: str) -> re.Match[str]:
    if not (parts := _ADDRESS.fullmatch(address)):
        raise UserError(
            f"{key} is not the address of a dataset. Write hf://datasets/OWNER/NAME, followed if you like "
            "by @REVISION and by /PATTERN."
        )
    return parts


def matches_pattern(name: str, pattern: str) -> bool:
    """A pattern names files or a folder, and its * also crosses folders."""
    forms = {pattern, pattern.replace("**/", ""), f"{pattern.rstrip('/')}/*"}
    return name == pattern or any(fnmatch.fnmatchcase(name, form) for form in forms)


def list_hub(address: str, key: str) -> Listing:
    from huggingface_hub import constants, file_download

    parts = parse_address(address, key)
    repo, pattern, origin = parts["repo"], parts["pattern"], f"{key}={address}"
    subject = f"{origin} does not exist on disk, and" if is_bare_name(address) else origin
    record = cache_path("hub", digest(repo, parts["revision"], pattern), "files.v1.json")
    try:
        commit, sizes = _contents(repo, parts["revision"], subject)
    except Unreachable:
        if not record.exists():
            raise
        commit, sizes = json.loads(record.read_bytes())
        log.warning(f"The Hub cannot be reached, so {repo} is used as it was at commit {commit[:8]}.")
    folder = file_download.repo_folder_name(repo_id=repo, repo_type="dataset")
    root = Path(constants.HF_HUB_CACHE, folder, "snapshots", commit)

    def fetch(names: Sequence[str]) -> None:
        with writing_to(record.parent, MOVE_CACHE):
            _download(repo, commit, root, {name: sizes[name] for name in names}, subject)
            write_whole(record, json.dumps([commit, sizes]))

    if pattern in sizes:
        return Listing(origin, root, [pattern], alone=True, remote_sizes=sizes, fetch=fetch)
    names = sorted(name for name in sizes if not is_hidden(name) and matches_pattern(name, pattern or "*"))
    return Listing(origin, root, names, whole=not pattern, remote_sizes=sizes, fetch=fetch)


def _contents(repo: str, revision: str | None, subject: str) -> tuple[str, dict[str, int]]:
    """Return the commit, and the size of each of its files."""
    from huggingface_hub import HfApi
    from huggingface_hub.hf_api import RepoFile

    with explained(subject, "Check the address."):
        api = HfApi()
        commit = str(api.dataset_info(repo, revision=revision, timeout=30).sha)
        tree = api.list_repo_tree(repo, recursive=True, revision=commit, repo_type="dataset")
        return commit, {entry.path: entry.size for entry in tree if isinstance(entry, RepoFile)}


def _download(repo: str, commit: str, root: Path, sizes: dict[str, int], subject: str) -> None:
    from huggingface_hub import hf_hub_download, utils

    def is_whole(name: str) -> bool:
        return (root / name).exists() and (root / name).stat().st_size == sizes[name]

    def download(name: str) -> int:
        with explained(subject, "Check the address."):
            hf_hub_download(repo, name, repo_type="dataset", revision=commit)
            if not is_whole(name):  # the client takes a cached file on trust
                hf_hub_download(repo, name, repo_type="dataset", revision=commit, force_download=True)
        return sizes[name]

    missing = [name for name in sizes if not is_whole(name)]
    total = sum(sizes[name] for name in missing)
    check_room(root, total, "Set HF_HUB_CACHE, or lower data.max_gb.")
    utils.disable_progress_bars("huggingface_hub.http_get")  # one bar in all, not one a file
    utils.disable_progress_bars("huggingface_hub.xet_get")
    with progress(f"Downloading {repo}", total) as advance, ThreadPoolExecutor(PARALLEL_DOWNLOADS) as pool:
        for size in pool.map(download, missing):
            advance(size)
