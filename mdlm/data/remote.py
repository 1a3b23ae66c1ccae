"""Lists and fetches data that is not on a local disk: on the Hub, at an address that fsspec knows, or on a mount."""

import fnmatch
import json
import logging
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from mdlm.core.hub_client import Unreachable, explained, is_repo_id
from mdlm.core.outputs import sync, write_whole
from mdlm.data.cache import MOVE_CACHE, cache_path, check_room, digest, progress, writing_to
from mdlm.data.decoding import content_suffix
from mdlm.data.formats import SHARD_SUFFIXES, sidecars
from mdlm.data.listing import Listing, is_hidden, is_pattern, list_local
from mdlm.errors import UserError

log = logging.getLogger(__name__)

_HUB_PREFIX = re.compile(r"hf://(?!buckets/)|(https?://)?(www\.)?(huggingface|hf)\.co/")
_HUB_ADDRESS = re.compile(
    rf"(({_HUB_PREFIX.pattern})datasets/|(?!\w+://))(?P<repo>[\w.-]+/[\w.-]+)"
    r"((@|/tree/|/blob/|/resolve/)(?P<revision>refs/\w+/\w+|[^/?]+))?(/(?P<pattern>.*?))?(\?download=true)?"
)
# What the stores call the thing that changes when a file is written, from the most telling on.
_VERSION_FIELDS = ("ETag", "etag", "generation", "LastModified", "Last-Modified", "mtime", "created")


def is_remote(path: str | None) -> bool:
    return path is not None and ("://" in path or on_hub(path))


def on_hub(path: str) -> bool:
    """Say whether `path` is a Hub address, or an OWNER/NAME that is neither in a local folder nor a file's name."""
    repo = path.partition("@")[0]
    is_local = os.path.lexists(repo.partition("/")[0]) or content_suffix(repo).lstrip(".").isalpha()
    return bool(_HUB_PREFIX.match(path)) or (is_repo_id(repo) and not is_local)


def parse_address(address: str, key: str) -> re.Match[str]:
    """Return the `repo`, `revision` and `pattern` of a Hub address."""
    if not (parts := _HUB_ADDRESS.fullmatch(address)):
        raise UserError(f"{key} is not a dataset. Write hf://datasets/OWNER/NAME[@REVISION][/PATTERN].")
    return parts


def matches_pattern(name: str, pattern: str) -> bool:
    """Match a pattern that names files or a folder, and whose * also crosses folders."""
    forms = {pattern, pattern.replace("**/", ""), f"{pattern.rstrip('/')}/*"}
    return name == pattern or any(fnmatch.fnmatchcase(name, form) for form in forms)


def check_address(address: str, key: str) -> None:
    """Check an address's form. Only a bare OWNER/NAME is looked up, since it may be a mistyped local path."""
    import fsspec

    protocol = address.partition("://")[0]
    if _HUB_PREFIX.match(address):
        parse_address(address, key)
    elif on_hub(address):
        with suppress(Unreachable):
            _list_hub(address, key)
    elif re.search(r"://[^/]*:[^/]*@|\?.*=", address):
        raise UserError(
            f"{key}={protocol}://... holds a password or a signature, which the run would store. Give it to the "
            "store's client in a variable, such as AWS_SECRET_ACCESS_KEY, or download the file."
        )
    else:
        with _explained(f"{key}={address}"):
            fsspec.get_filesystem_class(protocol)


def list_files(path: str, key: str) -> Listing:
    """List a path wherever it is. Nothing is downloaded before the listing's `fetch`."""
    if not is_remote(path):
        return list_local(path, key)
    return _list_hub(path, key) if on_hub(path) else _list_store(path, key)


def stage(shards: Sequence[Path], folder: Path) -> dict[Path, Path]:
    """Copy shards and their sidecars to a node's own disk, and return the copy of each shard."""
    import fsspec

    disk = fsspec.filesystem("file")
    copies = {shard: folder / f"mdlm-{digest(shard.absolute())}" / shard.name for shard in shards}
    infos: dict[Path, dict[str, Any]] = {}
    for shard, copy in copies.items():
        files = filter(Path.exists, [shard, *sidecars(shard)])
        infos |= {copy.with_name(file.name): disk.info(file) for file in files}
    _mirror(disk, infos, folder, "Set data.stage_dir to a folder that is writable and has room, or to null.")
    return copies


def _list_hub(address: str, key: str) -> Listing:
    from huggingface_hub import HfApi, RepoFile, constants, file_download, hf_hub_download, utils

    repo, revision, pattern = parse_address(address, key).group("repo", "revision", "pattern")
    origin = f"{key}={address}"
    subject = origin if _HUB_PREFIX.match(address) else f"{origin} does not exist on disk, and"
    record = cache_path("hub", digest(repo, revision, pattern), "files.v1.json")  # of the last download
    try:
        with explained(subject, "Check the address."):
            commit = str(HfApi().dataset_info(repo, revision=revision, timeout=30).sha)
            tree = HfApi().list_repo_tree(repo, recursive=True, revision=commit, repo_type="dataset")
            sizes = {entry.path: entry.size for entry in tree if isinstance(entry, RepoFile)}
    except Unreachable:
        if not record.exists():
            raise
        commit, sizes = json.loads(record.read_bytes())
        log.warning(f"The Hub cannot be reached, so {repo} is used as it was at commit {commit[:8]}.")
    folder = file_download.repo_folder_name(repo_id=repo, repo_type="dataset")
    root = Path(constants.HF_HUB_CACHE, folder, "snapshots", commit)

    def is_whole(name: str) -> bool:
        return (root / name).exists() and (root / name).stat().st_size == sizes[name]

    def download(name: str) -> None:
        with explained(subject, "Check the address."):
            hf_hub_download(repo, name, repo_type="dataset", revision=commit)
            if not is_whole(name):  # the client takes a cached file on trust
                hf_hub_download(repo, name, repo_type="dataset", revision=commit, force_download=True)

    def fetch(names: Sequence[str]) -> None:
        utils.disable_progress_bars("huggingface_hub.http_get")  # one bar in all, not one a file
        utils.disable_progress_bars("huggingface_hub.xet_get")
        with writing_to(record.parent):
            missing = [name for name in names if not is_whole(name)]
            check_room(root, sum(sizes[name] for name in missing), "Set HF_HUB_CACHE, or lower data.max_gb.")
            _in_parallel(download, missing, f"Downloading {repo}")
            write_whole(record, json.dumps([commit, sizes]))

    if pattern in sizes:
        return Listing(origin, root, [pattern], alone=True, remote_sizes=sizes, fetch=fetch)
    names = sorted(name for name in sizes if not is_hidden(name) and matches_pattern(name, pattern or "*"))
    return Listing(origin, root, names, whole=not pattern, remote_sizes=sizes, fetch=fetch)


def _list_store(address: str, key: str) -> Listing:
    import fsspec

    check_address(address, key)
    origin = f"{key}={address}"
    with _explained(origin):
        store, path = fsspec.core.url_to_fs(address)
        alone = not is_pattern(path) and store.isfile(path)
        whole = not is_pattern(path) and not alone
        base = path.rstrip("/") if whole else re.split(r"[*?\[]", path)[0].rpartition("/")[0]
        search = store.find if whole else store.glob
        found = {path: store.info(path)} if alone else search(path, detail=True)
        has_shards = any(name.lower().endswith(SHARD_SUFFIXES) for name in found)
        may_have_sidecars = has_shards and not whole and "http" not in store.protocol
        everything = found | (store.find(base, detail=True) if may_have_sidecars else {})
    infos = {name.removeprefix(base).lstrip("/"): info for name, info in everything.items()}
    files = [name.removeprefix(base).lstrip("/") for name, info in found.items() if info["type"] == "file"]
    if not (names := sorted(name for name in files if alone or not is_hidden(name))):
        raise UserError(f"{origin} does not exist, or is empty. Check the address.")
    root = cache_path("stores", digest(store.unstrip_protocol(base)))

    def fetch(wanted: Sequence[str]) -> None:
        _mirror(store, {root / name: infos[name] for name in wanted}, root, MOVE_CACHE)

    sizes = {name: info["size"] or 0 for name, info in infos.items()}
    return Listing(origin, root, names, alone, whole, sizes, fetch)


def _mirror(store: Any, infos: Mapping[Path, dict[str, Any]], folder: Path, fix: str) -> None:
    """Bring each copy up to date with the file that its info describes. A hidden file beside it holds its version."""

    def version(copy: Path) -> str:
        changed = next((infos[copy][field] for field in _VERSION_FIELDS if field in infos[copy]), None)
        return digest(changed, infos[copy]["size"], copy.stat().st_size)

    def download(copy: Path) -> None:
        partial = copy.with_name(f".{copy.name}.partial")
        copy.parent.mkdir(parents=True, exist_ok=True)
        with _explained(infos[copy]["name"]):
            store.get_file(infos[copy]["name"], str(partial))
        sync(partial)
        partial.replace(copy)
        write_whole(copy.with_name(f".{copy.name}.version"), version(copy))

    def is_current(copy: Path) -> bool:
        noted = copy.with_name(f".{copy.name}.version")
        return copy.exists() and noted.exists() and noted.read_text() == version(copy)

    with writing_to(folder, fix):
        shards = [copy for copy in infos if copy.suffix.lower() in SHARD_SUFFIXES]
        for gone in {sidecar for shard in shards for sidecar in sidecars(shard)} - infos.keys():
            gone.unlink(missing_ok=True)
        missing = [copy for copy in infos if not is_current(copy)]
        check_room(folder, sum(infos[copy]["size"] or 0 for copy in missing), fix)
        _in_parallel(download, missing, "Copying the data")


def _in_parallel(work: Callable[[Any], None], files: Sequence[Any], label: str) -> None:
    with ThreadPoolExecutor(8) as pool:
        list(progress(pool.map(work, files), label, len(files)))


@contextmanager
def _explained(subject: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each store's client has errors of its own
        cause = re.sub(r"\?\S+", "", f"{type(error).__name__}: {error}")[:200]  # a redirect may be signed
        raise UserError(f"{subject} cannot be read ({cause}). Check the address and credentials.") from None
