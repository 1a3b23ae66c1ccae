"""One rank that `launch.start` started: python -m mdlm.parallel.worker MAILBOX PARENT_PID

The mailbox is a folder through which parent and ranks talk. It holds the job, and later perhaps a request to
stop, the first error and the result.
"""

import ctypes
import json
import os
import pkgutil
import signal
import sys
import threading
import time
import traceback
from contextlib import suppress
from pathlib import Path

from mdlm import console
from mdlm.errors import Diverged, UserError

JOB, STOP, ERROR, RESULT = "job.json", "stop", "error.json", "result.json"


def die_with_parent() -> None:
    """Torch's launcher gives each rank a process group of its own, in which it would outlive a SIGKILL."""
    if sys.platform == "linux":
        set_parent_death_signal = 1
        ctypes.CDLL(None).prctl(set_parent_death_signal, signal.SIGKILL)


def _watch(mailbox: Path, parent: int) -> None:
    """Leave as soon as another rank has failed, even from inside a collective that would never return."""
    forwarded = False
    while os.getppid() == parent and not (mailbox / ERROR).exists():
        if not forwarded and (mailbox / STOP).exists():
            forwarded = True
            os.kill(os.getpid(), signal.SIGUSR1)
        time.sleep(0.05)
    os._exit(1)


def main(mailbox: Path, parent: int) -> None:
    die_with_parent()
    threading.Thread(target=_watch, args=(mailbox, parent), daemon=True).start()
    rank, job = int(os.environ["RANK"]), json.loads((mailbox / JOB).read_bytes())
    sys.path[:] = job["path"]
    console.start_logging(quiet=rank != 0)
    try:
        result = pkgutil.resolve_name(job["function"])(job["argument"])
    except Exception as error:
        mendable = isinstance(error, UserError)
        report = mailbox / f"{rank}.{ERROR}"
        text = str(error) if mendable else traceback.format_exc()
        kind = {"mendable": mendable, "diverged": isinstance(error, Diverged)}
        report.write_text(json.dumps({"rank": rank, "text": text} | kind))
        with suppress(FileExistsError):  # a later error is only an echo of the first
            os.link(report, mailbox / ERROR)
        sys.stdout.flush()
        os._exit(1)
    if os.environ["LOCAL_RANK"] == "0":
        (mailbox / RESULT).write_text(json.dumps({"result": result}))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
