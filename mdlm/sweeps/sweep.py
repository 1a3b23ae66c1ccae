"""A sweep from its first job to its summary. Hydra's launcher decides where each job's `Sweep.__call__` runs."""

import atexit
import logging
import math
import os
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psutil

from mdlm.config import command
from mdlm.config.multirun import Multirun
from mdlm.core import console, outputs
from mdlm.errors import UNFINISHED, UserError
from mdlm.parallel import cluster, signals
from mdlm.sweeps import checks, locks, process, summary
from mdlm.sweeps.arm import Ending
from mdlm.sweeps.job import Job

log = logging.getLogger(__name__)

_REQUEUE_NOTICE = 60  # seconds that a job waits for SIGUSR2 after SIGTERM


@contextmanager
def sweeping(plan: Multirun) -> Iterator[tuple["Sweep", dict[str, Any]]]:
    if cluster.place(plan.nodes):
        plan = replace(plan, folder=_agreed(plan.folder))
    checks.check(plan)
    hydra: dict[str, Any] = {"hydra.sweep.dir": plan.folder}
    gpus = []
    if "joblib" in plan.launcher:
        gpus = [] if plan.device == "cpu" else locks.visible_gpus()
        jobs = plan.n_jobs if plan.n_jobs > 0 else len(gpus) or _cores()
        # joblib would hand several arms to one worker after seeing how fast finished ones go by.
        hydra |= {"hydra.launcher.n_jobs": min(jobs, plan.batch), "hydra.launcher.batch_size": 1}
    with outputs.writing(plan.folder, "run_dir"):
        plan.folder.mkdir(parents=True, exist_ok=True)
        mailbox = Path(tempfile.mkdtemp(prefix=".sweep-", dir=plan.folder)).absolute()
    if "submitit" in plan.launcher:
        log.info(
            f"Each arm is a job, and writes its output under {plan.folder / '.submitit'}. Waiting for them."
        )
    signals.received.clear()
    sweep = Sweep(plan, mailbox, gpus, os.getpid())
    try:
        with signals.on_stop_signal(sweep.stop.touch):
            yield sweep, hydra
    except _Stopped:
        pass
    except Exception as error:
        if type(error).__module__.startswith(("submitit", "joblib")):
            raise UserError(
                f"The launcher lost a job. Run again with run_dir={plan.folder}.\n{error}"
            ) from None
        if not sweep.stop.exists():  # Optuna objects to a search that was stopped before any result
            shutil.rmtree(mailbox)
            raise
    lines, interrupted = summary.read(mailbox), sweep.stop.exists()
    shutil.rmtree(mailbox)
    if lines and cluster.is_first_task():
        summary.show(lines, plan, interrupted)
    if any(line.is_bad for line in lines):
        raise SystemExit(1)
    if interrupted or any(line.ending.status == "stopped" for line in lines):
        raise SystemExit(UNFINISHED)


class _Stopped(BaseException):
    """Gets past Hydra, which would note an `Exception` and go on to the next job."""


@dataclass(frozen=True)
class Sweep:
    plan: Multirun
    mailbox: Path  # where this command's jobs, on whichever machine, leave their lines and look for `stop`
    gpus: list[str]  # that joblib's workers share
    pid: int

    @property
    def stop(self) -> Path:
        return self.mailbox / "stop"

    def __call__(self, config: command.Config) -> float:
        """The final val/nelbo. For Optuna, an arm without one is infinitely bad, and a stopped sweep's is NaN."""
        console.start_logging(quiet=not cluster.is_first_task())
        queued = "submitit" in self.plan.launcher
        in_worker = not queued and os.getpid() != self.pid
        if in_worker:  # a Ctrl-C that found it idle would make joblib kill the others as they save
            signal.signal(signal.SIGINT, signal.SIG_IGN)

        def stopping() -> bool:
            orphaned = in_worker and not psutil.pid_exists(self.pid)
            return bool(signals.received) or orphaned or self.stop.exists()

        ending = process.INTERRUPTED
        with signals.on_stop_signal(lambda: None):
            if not stopping():
                line = Job(self.plan, config, self.mailbox, self.gpus, in_worker, stopping).run()
                line.post(self.mailbox)
                ending = line.ending
            if queued and ending == process.INTERRUPTED:
                self._await_requeue()
        if queued:
            return self._end_queued_job(ending)
        if ending != process.INTERRUPTED and not stopping():
            return math.inf if ending.nelbo is None else ending.nelbo
        self.stop.touch()
        if in_worker:
            return math.nan
        raise _Stopped

    def _await_requeue(self) -> None:
        """Slurm pre-empts with SIGTERM and then SIGUSR2. It cancels with SIGTERM alone, which must requeue nothing."""
        deadline = time.monotonic() + _REQUEUE_NOTICE
        while (
            signal.SIGUSR2 not in signals.received and not self.stop.exists() and time.monotonic() < deadline
        ):
            time.sleep(0.1)

    def _end_queued_job(self, ending: Ending) -> float:
        if ending == process.INTERRUPTED and signal.SIGUSR2 in signals.received and not self.stop.exists():
            signal.raise_signal(signal.SIGUSR2)  # the arm is saved, so submitit's handler may requeue it
        if ending.status != "finished":
            # Only at exit: without its result, the launcher would give up on all the other jobs.
            atexit.register(_exit_with, UNFINISHED if ending.status == "stopped" else 1)
        if ending == process.INTERRUPTED:
            return math.nan
        return math.inf if ending.nelbo is None else ending.nelbo


def _exit_with(status: int) -> None:
    sys.stdout.flush()
    os._exit(status)


def _cores() -> int:
    import joblib

    return joblib.cpu_count()


def _agreed(folder: Path) -> Path:
    """Under torchrun or srun each rank would name the sweep by its own clock."""
    from mdlm.parallel import launch, world

    with launch.under_launcher(nodes=1):
        return Path(world.broadcast(str(folder)))
