"""What the jobs of sweeps take turns at: an arm, and the GPUs of a machine."""

import errno
import fcntl
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path


def visible_gpus() -> list[str]:
    """As CUDA_VISIBLE_DEVICES would name them."""
    import torch

    count = torch.cuda.device_count()  # asks the driver's management library, and so starts no CUDA
    named = os.environ.get("CUDA_VISIBLE_DEVICES")
    return named.split(",")[:count] if named else [str(index) for index in range(count)]


@contextmanager
def taken(folder: Path, names: list[str], count: int, stopping: Callable[[], bool]) -> Iterator[list[str]]:
    """Hold `count` of `names` against other processes. Gives none if `stopping` ends the wait."""
    folder.mkdir(parents=True, exist_ok=True)
    while True:
        with ExitStack() as files:  # all or none: two jobs that each kept a part would wait for ever
            held: list[str] = []
            for name in names:
                if len(held) < count and _lock(folder / name.replace("/", "_"), files):
                    held.append(name)
            if len(held) == count:
                yield held
                return
        if stopping():
            yield []
            return
        time.sleep(0.2)


def _lock(path: Path, files: ExitStack) -> bool:
    file = path.open("w")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EAGAIN, errno.EACCES):  # any other is a file system without locks
            file.close()
            return False
    files.enter_context(file)
    return True
