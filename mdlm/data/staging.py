"""Copies shards from a slow mount to a node's own disk."""

import os
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from mdlm.data.cache import check_room, digest, writing_to
from mdlm.data.decoding import Advance, first_bytes
from mdlm.data.formats import sidecars
from mdlm.data.progress import progress

_PARALLEL_COPIES = 16
_FIX = "Set data.stage_dir to a folder that is writable and has room, or to null."


def stage(shards: Sequence[Path], stage_dir: Path) -> list[Path]:
    """The shards' copies. The first process of a node to come copies, and the others wait for it.

    A copy's folder is named after the size and time of the shard and its sidecars, and a file gets its name
    only when it is whole. So whatever is found under the expected name is complete and current.
    """
    plan: dict[Path, Path] = {}  # original: copy
    for shard in shards:
        first_bytes(shard)
        files = [shard, *filter(Path.exists, sidecars(shard))]
        version = digest([(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files])
        plan |= {file: stage_dir / f"mdlm-{digest(shard.absolute())}" / version / file.name for file in files}
    with writing_to(stage_dir, _FIX):
        for shard in shards:
            _remove_older_versions(plan[shard])
        missing = {file: copy for file, copy in plan.items() if _size(copy) != file.stat().st_size}
        needed = sum(file.stat().st_size - max(0, _size(_partial(copy))) for file, copy in missing.items())
        check_room(stage_dir, needed, _FIX)
        stop = threading.Event()
        with progress("Staging", needed) as advance, ThreadPoolExecutor(_PARALLEL_COPIES) as pool:
            try:
                list(pool.map(lambda file: _copy(file, missing[file], advance, stop), missing))
            finally:
                stop.set()
    return [plan[shard] for shard in shards]


def _copy(original: Path, copy: Path, advance: Advance, stop: threading.Event) -> None:
    copy.parent.mkdir(parents=True, exist_ok=True)
    with original.open("rb") as source, _partial(copy).open("ab") as target:
        source.seek(target.tell())
        while block := source.read(2**23):
            if stop.is_set():
                return
            advance(target.write(block))
        target.flush()
        os.fsync(target.fileno())
    _partial(copy).replace(copy)


def _remove_older_versions(copy: Path) -> None:
    for file in copy.parents[1].glob("*/*"):
        if file.parent != copy.parent:
            file.unlink()


def _partial(copy: Path) -> Path:
    return copy.with_name(f".{copy.name}.part")


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else -1
