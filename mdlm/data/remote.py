"""Lists a path wherever it is: on disk, on the Hub, or at an address that fsspec knows, such as s3://."""

import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any

from mdlm.core.hub_client import Unreachable
from mdlm.core.outputs import write_whole
from mdlm.data.cache import MOVE_CACHE, cache_path, check_room, digest, writing_to
from mdlm.data.formats import SHARD_SUFFIXES
from mdlm.data.hub import PARALLEL_DOWNLOADS, is_bare_name, list_hub, on_hub, parse_address
from mdlm.data.listing import Listing, is_hidden, is_pattern, list_local
from mdlm.data.progress import progress
from mdlm.errors import UserError

# What the stores call the things that change when a file is written.
_VERSION_FIELDS = ("size", "ETag", "etag", "generation", "LastModified", "Last-Modified", "mtime", "created")


def is_remote(path: str | None) -> bool:
    return path is not None and ("://" in path or on_hub(path))


def list_files(path: str, key: str) -> Listing:
    """Nothing is downloaded before the listing's `fetch`."""
    if not is_remote(path):
        return list_local(path, key)
    if on_hub(path):
        return list_hub(path, key)
    check_address(path, key)
    return _list_store(path, key)


def check_address(address: str, key: str) -> None:
    """Check its form. Only a bare OWNER/NAME is looked up, so that a mistyped local path does not pass."""
    import fsspec

    if on_hub(address):
        parse_address(address, key)
        if is_bare_name(address):
            with suppress(Unreachable):
                list_hub(address, key)
        return
    protocol = address.partition("://")[0]
    if re.search(r"://[^/]*:[^/]*@|\?.*=", address):
        raise UserError(
            f"{key}={protocol}://... holds a password or a signature, which the run would store. Give it to the "
            "store's client in a variable, such as AWS_SECRET_ACCESS_KEY, or download the file."
        )
    try:
        fsspec.get_filesystem_class(protocol)
    except (ImportError, ValueError) as error:
        raise UserError(
            f"{key}={address} cannot be read: {error}. Install it, or copy the files here."
        ) from None


def _list_store(address: str, key: str) -> Listing:
    import fsspec

    origin = f"{key}={address}"
    with _explained(origin):
        store, path = fsspec.core.url_to_fs(address)
        whole = not is_pattern(path) and not store.isfile(path)
        alone = not is_pattern(path) and not whole
        base = path.rstrip("/") if whole else re.split(r"[*?\[]", path)[0].rpartition("/")[0]
        if alone:
            found = {path: store.info(path)}
        else:
            found = store.find(path, detail=True) if whole else store.glob(path, detail=True)
        infos = {
            name.removeprefix(base).lstrip("/"): info
            for name, info in found.items()
            if info["type"] == "file"
        }
        names = sorted(name for name in infos if alone or not is_hidden(name))
    if not names:
        raise UserError(f"{origin} does not exist, or is empty. Check the address.")
    root = cache_path("stores", digest(store.unstrip_protocol(base)))

    def download(name: str) -> int:
        """A hidden note beside each copy says which version of the file it is."""
        copy = root / name
        copy.parent.mkdir(parents=True, exist_ok=True)
        partial = copy.with_name(f".{copy.name}.partial")
        with _explained(origin):
            store.get_file(f"{base}/{name}", str(partial))
        partial.replace(copy)
        write_whole(copy.with_name(f".{copy.name}.version"), _version(infos[name]))
        return copy.stat().st_size

    def is_current(name: str) -> bool:
        note = (root / name).with_name(f".{(root / name).name}.version")
        return (root / name).exists() and note.exists() and note.read_text() == _version(infos[name])

    def fetch(wanted: Sequence[str]) -> None:
        with writing_to(root, MOVE_CACHE), ThreadPoolExecutor(PARALLEL_DOWNLOADS) as pool:
            missing = [name for name in wanted if not is_current(name)]
            total = sum(sizes[name] for name in missing)
            check_room(root, total, MOVE_CACHE)
            with progress("Downloading", total) as advance:
                for size in pool.map(download, missing):
                    advance(size)

    if not whole:  # a shard's sidecars lie outside the pattern
        with _explained(origin):
            infos |= _beside_shards(store, base, names)
    sizes = {name: info["size"] or 0 for name, info in infos.items()}
    return Listing(origin, root, names, alone, whole, sizes, fetch)


def _beside_shards(store: Any, base: str, names: Sequence[str]) -> dict[str, Any]:
    if "http" in store.protocol or not any(name.lower().endswith(SHARD_SUFFIXES) for name in names):
        return {}
    return {name.removeprefix(base).lstrip("/"): info for name, info in store.find(base, detail=True).items()}


def _version(info: dict[str, Any]) -> str:
    return digest([info.get(field) for field in _VERSION_FIELDS])


@contextmanager
def _explained(origin: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each store's client has errors of its own
        cause = re.sub(r"\?\S+", "", str(error))[:200]  # a redirect's address may be signed
        raise UserError(
            f"{origin} cannot be read ({type(error).__name__}: {cause}). Check the address and the credentials."
        ) from None
