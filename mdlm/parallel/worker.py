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
from typing import NoReturn

from mdlm.core import console
from mdlm.core.secrets import scrub
from mdlm.errors import Diverged, UserError

JOB = "job.json"
STOP = "stop"
ERROR = "error.json"
RESULT = "result.json"
_MAILBOX = "MDLM_MAILBOX"  # the variable that names it


def die_with_parent(number: int = signal.SIGKILL) -> None:
    """Get this signal when the parent dies. In its own process group, a rank would outlive the parent's SIGKILL."""
    if sys.platform == "linux":
        set_parent_death_signal = 1
        ctypes.CDLL(None).prctl(set_parent_death_signal, number)


def _watch(mailbox: Path, parent: int) -> None:
    """Leave as soon as another rank has failed, even from inside a collective that would never return."""
    forwarded = False
    while os.getppid() == parent and not (mailbox / ERROR).exists():
        if not forwarded and (mailbox / STOP).exists():
            forwarded = True
            os.kill(os.getpid(), signal.SIGUSR1)
        time.sleep(0.05)
    os._exit(1)


def abort(error: Exception, shown: bool = True) -> NoReturn:
    """End this rank, from any thread. A normal exit would wait for collectives that can no longer finish."""
    mendable = isinstance(error, UserError)
    text = str(error) if mendable else traceback.format_exc()
    if _MAILBOX in os.environ:
        mailbox = Path(os.environ[_MAILBOX])
        rank = int(os.environ["RANK"])
        report = mailbox / f"{rank}.{ERROR}"
        kind = {"mendable": mendable, "diverged": isinstance(error, Diverged)}
        report.write_text(json.dumps({"rank": rank, "text": scrub(text)} | kind))
        with suppress(FileExistsError):  # a later error is only an echo of the first
            os.link(report, mailbox / ERROR)
    elif shown:
        console.error(text)
    with suppress(OSError):
        sys.stdout.flush()
    os._exit(1)


def main(mailbox: Path, parent: int) -> None:
    die_with_parent()
    threading.Thread(target=_watch, args=(mailbox, parent), daemon=True).start()
    os.environ[_MAILBOX] = str(mailbox)
    mine = mailbox / f"{os.environ['LOCAL_RANK']}.{JOB}"
    job = json.loads(mine.read_bytes())
    mine.unlink()  # its config may hold secrets, and a kill would leave it behind
    sys.path[:] = job["path"]
    console.start_logging(quiet=os.environ["RANK"] != "0")
    try:
        result = pkgutil.resolve_name(job["function"])(job["argument"])
    except Exception as error:
        abort(error)
    if os.environ["LOCAL_RANK"] == "0":
        (mailbox / RESULT).write_text(json.dumps({"result": result}))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
