"""Trains an arm in a process of its own, so that a crash, a CUDA error or a memory peak stays with that arm."""

import importlib
import multiprocessing
import os
import signal
import sys
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from mdlm.core import console
from mdlm.core.secrets import scrub
from mdlm.errors import UNFINISHED, Diverged, RankFailed, UserError
from mdlm.parallel import signals, worker
from mdlm.sweeps.arm import Ending
from mdlm.sweeps.locks import visible_gpus

# Imported before the fork, which saves each arm several seconds.
_SLOW_IMPORTS = ("mdlm.training.fit", "torch._dynamo", "matplotlib.figure")
INTERRUPTED = Ending("stopped", reason="a signal")


def train_here(config: dict[str, Any], overrides: list[str]) -> Ending:
    from mdlm.training import fit
    from mdlm.training.stopping import SIGNAL

    try:
        outcome = fit.train(config, overrides)
    except SystemExit as asked:  # the ranks were stopped before they had anything to save
        if asked.code != UNFINISHED:
            raise
        return INTERRUPTED
    if not outcome["finished"]:
        return (
            INTERRUPTED
            if outcome["stopped_by"] == SIGNAL
            else Ending("stopped", reason=outcome["stopped_by"])
        )
    if outcome["stopped_by"]:  # another rank may have been the one to get the signal
        signals.received.add(signal.SIGTERM)
    return Ending("finished", outcome["nelbo"])


def ending_of(error: Exception) -> Ending:
    if isinstance(error, UserError):
        return Ending("diverged" if isinstance(error, Diverged) else "failed", reason=scrub(str(error)))
    text = str(error) if isinstance(error, RankFailed) else "".join(traceback.format_exception(error))
    return Ending("crashed", reason=scrub(text.strip()))


def train_apart(
    config: dict[str, Any],
    overrides: list[str],
    gpus: list[str],
    log: Path | None,
    stopping: Callable[[], bool],
) -> Ending:
    forks = sys.platform == "linux" and not visible_gpus()  # neither CUDA nor Metal survives a fork
    multiprocessing.set_start_method("fork" if forks else "spawn", force=True)  # over joblib's own
    for module in _SLOW_IMPORTS if forks else ():
        importlib.import_module(module)
    if stopping():
        return INTERRUPTED
    answer, sender = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.Process(target=_child, args=(config, overrides, gpus, log, sender))
    child.start()
    assert child.pid is not None
    asked = False
    try:
        while not answer.poll(0.1) and child.is_alive():
            if not asked and (asked := stopping()):
                os.kill(child.pid, signal.SIGUSR1)
        ending = answer.recv() if answer.poll() else None
        child.join()
    finally:
        child.kill()
    return ending or _death(child.exitcode or 0)


def _child(
    config: dict[str, Any], overrides: list[str], gpus: list[str], log: Path | None, sender: Connection
) -> None:
    worker.die_with_parent()
    for number in signals.stop_signals():  # until training begins there is nothing to save
        signal.signal(number, signal.SIG_DFL)
    if gpus:
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
    if log:
        with log.open("a") as file:
            for stream in (sys.stdout, sys.stderr):
                os.dup2(file.fileno(), stream.fileno())
    console.start_logging()
    try:
        sender.send(train_here(config, overrides))
    except KeyboardInterrupt:
        sender.send(INTERRUPTED)
    except Exception as error:
        sender.send(ending_of(error))


def _death(code: int) -> Ending:
    if -code in signals.STOP_SIGNALS:
        return INTERRUPTED
    how = signal.strsignal(-code) if code < 0 else f"exit status {code}"
    hint = " Most often the machine ran out of memory: lower hardware.micro_batch_size."
    return Ending("crashed", reason=f"The process died ({how}).{hint if code == -signal.SIGKILL else ''}")
