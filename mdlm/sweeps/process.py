"""Trains an arm in a child process, so that a crash, a CUDA error or a memory peak stays with that arm."""

import importlib
import multiprocessing
import os
import signal
import sys
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path

from mdlm.core import console
from mdlm.core.secrets import scrub
from mdlm.errors import Diverged, RankFailed, UserError
from mdlm.parallel import signals, worker
from mdlm.sweeps.arm import Ending

INTERRUPTED = Ending("stopped", reason="a signal")


def visible_gpus() -> list[str]:
    """Return the GPUs as CUDA_VISIBLE_DEVICES would name them."""
    import torch

    count = torch.cuda.device_count()  # asks NVML, and so does not initialise CUDA
    named = os.environ.get("CUDA_VISIBLE_DEVICES")
    return named.split(",")[:count] if named else [str(index) for index in range(count)]


def ending_of(error: Exception) -> Ending:
    if isinstance(error, UserError):
        return Ending("diverged" if isinstance(error, Diverged) else "failed", reason=scrub(str(error)))
    text = str(error) if isinstance(error, RankFailed) else "".join(traceback.format_exception(error))
    return Ending("crashed", reason=scrub(text.strip()))


def run_in_child(
    train: Callable[[], Ending], gpus: list[str], log: Path | None, should_stop: Callable[[], bool]
) -> Ending:
    """Call `train` in a child process, which gets SIGUSR1 once `should_stop` is true."""
    can_fork = sys.platform == "linux" and not (gpus or visible_gpus())  # neither CUDA nor Metal survives it
    multiprocessing.set_start_method("fork" if can_fork else "spawn", force=True)  # joblib sets its own
    if can_fork:  # every arm then inherits these imports, which take seconds
        for module in ("mdlm.training.fit", "torch._dynamo", "matplotlib.figure"):
            importlib.import_module(module)
    if should_stop():
        return INTERRUPTED
    receiver, sender = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.Process(target=_child, args=(train, gpus, log, sender))
    child.start()
    assert child.pid
    try:
        is_stopping = False
        while not receiver.poll(0.1) and child.is_alive():
            if not is_stopping and should_stop():
                is_stopping = True
                os.kill(child.pid, signal.SIGUSR1)
        ending = receiver.recv() if receiver.poll() else None
        child.join()
    finally:
        child.kill()
    return ending or _ending_of_exit_code(child.exitcode or 0)


def _child(train: Callable[[], Ending], gpus: list[str], log: Path | None, sender: Connection) -> None:
    worker.die_with_parent()
    for number in signals.stop_signals():  # until training begins there is nothing to save
        signal.signal(number, signal.SIG_DFL)
    if gpus:
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
    if log:
        with log.open("a") as file:
            os.dup2(file.fileno(), sys.stdout.fileno())
            os.dup2(file.fileno(), sys.stderr.fileno())
    console.start_logging()
    try:
        sender.send(train())
    except KeyboardInterrupt:
        sender.send(INTERRUPTED)
    except Exception as error:
        sender.send(ending_of(error))


def _ending_of_exit_code(code: int) -> Ending:
    if -code in signals.STOP_SIGNALS:
        return INTERRUPTED
    reason = f"The process died ({signal.strsignal(-code) if code < 0 else f'exit status {code}'})."
    if code == -signal.SIGKILL:
        reason += " Most often the machine ran out of memory: lower hardware.micro_batch_size."
    return Ending("crashed", reason=reason)
