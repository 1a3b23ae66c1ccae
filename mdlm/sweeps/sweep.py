"""A sweep from its checks to its summary. Hydra's launcher decides where each `Sweep.__call__` runs."""

import atexit
import logging
import math
import os
import shlex
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psutil
from pydantic import TypeAdapter

from mdlm.config import command
from mdlm.config.instantiate import check_component, instantiate
from mdlm.config.multirun import Multirun
from mdlm.core import console, outputs
from mdlm.core.hub_client import on_disk
from mdlm.core.secrets import is_secret
from mdlm.errors import UNFINISHED, UserError
from mdlm.parallel import cluster, signals
from mdlm.sweeps import settings
from mdlm.sweeps.arm import FAILURES
from mdlm.sweeps.process import INTERRUPTED, visible_gpus
from mdlm.sweeps.trial import Result, Trial

log = logging.getLogger(__name__)

_REQUEUE_SECONDS = 60  # how long a job waits for SIGUSR2 after SIGTERM


@contextmanager
def sweeping(plan: Multirun) -> Iterator[tuple["Sweep", dict[str, Any]]]:
    """Span Hydra's multirun. Yield the function that each job calls, and Hydra's own settings."""
    if cluster.place(plan.nodes):  # each rank would name the sweep by its own clock
        from mdlm.parallel import launch, world

        with launch.under_launcher(nodes=1):
            plan = replace(plan, folder=Path(world.broadcast(str(plan.folder))))
    _check(plan)
    hydra: dict[str, Any] = {"hydra.sweep.dir": plan.folder}
    gpus = []
    if "joblib" in plan.launcher:
        import joblib

        gpus = [] if plan.device == "cpu" else visible_gpus()
        workers = plan.n_jobs if plan.n_jobs > 0 else len(gpus) or joblib.cpu_count()
        # joblib would hand several arms to one worker after seeing how fast finished ones go by.
        hydra |= {"hydra.launcher.n_jobs": min(workers, plan.batch), "hydra.launcher.batch_size": 1}
    if "submitit" in plan.launcher:
        log.info(f"Each arm is a job, with its output under {plan.folder / '.submitit'}. Waiting for them.")
    with outputs.writing(plan.folder, "run_dir"):
        plan.folder.mkdir(parents=True, exist_ok=True)
        mailbox = Path(tempfile.mkdtemp(prefix=".sweep-", dir=plan.folder)).absolute()
    sweep = Sweep(plan, mailbox, gpus, os.getpid())
    signals.received.clear()
    try:
        with signals.on_stop_signal(sweep.stop_file.touch):
            yield sweep, hydra
    except _Stopped:
        pass
    except Exception as error:
        if type(error).__module__.startswith(("submitit", "joblib")):
            raise UserError(
                f"The launcher lost a job. Run again with run_dir={plan.folder}.\n{error}"
            ) from None
        if not sweep.stop_file.exists():  # Optuna objects to a search that was stopped before any result
            shutil.rmtree(mailbox)
            raise
    sweep.finish()


class _Stopped(BaseException):
    """Gets past Hydra, which would note an `Exception` and go on to the next job."""


@dataclass(frozen=True)
class Sweep:
    plan: Multirun
    mailbox: Path  # where the jobs, on whichever machine, leave their results and look for `stop_file`
    gpus: list[str]  # shared by joblib's workers
    pid: int

    @property
    def stop_file(self) -> Path:
        return self.mailbox / "stop"

    def __call__(self, config: command.Config) -> float:
        """Run one arm and return its cost. Optuna gets infinity for a failure, and NaN for a stopped sweep."""
        console.start_logging(quiet=not cluster.is_first_task())
        in_queue = "submitit" in self.plan.launcher
        in_worker = not in_queue and os.getpid() != self.pid
        if in_worker:  # a Ctrl-C that found it idle would make joblib kill the others as they save
            signal.signal(signal.SIGINT, signal.SIG_IGN)

        def should_stop() -> bool:
            is_orphan = in_worker and not psutil.pid_exists(self.pid)
            return bool(signals.received) or is_orphan or self.stop_file.exists()

        ending = INTERRUPTED
        score = None
        with signals.on_stop_signal(lambda: None):
            if not should_stop():
                result = Trial(self.plan, config, self.gpus, self.mailbox, in_worker, should_stop).run()
                self._post(result)
                ending = result.ending
                score = result.score
            requeue = in_queue and ending == INTERRUPTED and self._is_preempted()
        if requeue:
            signal.raise_signal(signal.SIGUSR2)  # the arm is saved, so submitit's handler may requeue it
        if in_queue:
            if ending.status != "finished":
                # Only at exit: without this job's result, the launcher would give up on all the others.
                atexit.register(_exit_with, UNFINISHED if ending.status == "stopped" else 1)
        elif ending == INTERRUPTED or should_stop():
            self.stop_file.touch()
            if not in_worker:
                raise _Stopped
        if ending == INTERRUPTED:
            return math.nan
        return score.cost if score else math.inf

    def finish(self) -> None:
        """Print the summary, and exit with the status of the worst arm."""
        results: list[Result] = []
        for file in sorted(self.mailbox.glob("*.json")):
            result = TypeAdapter(Result).validate_json(file.read_bytes())
            requeued = (result.name, "stopped")
            results = [each for each in results if (each.name, each.ending.status) != requeued]
            results.append(result)
        statuses = {result.ending.status for result in results}
        if self.stop_file.exists():
            statuses.add("stopped")
        shutil.rmtree(self.mailbox)
        if results and cluster.is_first_task():
            _show_summary(results)
            if statuses & {"stopped", "failed", "crashed"}:
                is_clocked = self.plan.is_fresh and "run_dir" not in self.plan.per_job
                how = f"with run_dir={self.plan.folder}" if is_clocked else "again."
                log.info(f"To continue the sweep, run the same command {how}")
        if statuses.intersection(FAILURES):
            raise SystemExit(1)
        if "stopped" in statuses:
            raise SystemExit(UNFINISHED)

    def _post(self, result: Result) -> None:
        ending = result.ending
        if ending.status in FAILURES and not result.skipped:
            console.error(f"{result.name}: {ending.reason}")
        else:
            score = f", {result.score.metric} {result.score.value:.4f}" if result.score else ""
            log.info(f"=== {result.name}: {result.label}{score}")
        if self.mailbox.exists():  # a queued job may outlive the command
            file = self.mailbox / f"{time.time_ns()}-{os.getpid()}.json"
            outputs.write_whole(file, TypeAdapter(Result).dump_json(result))

    def _is_preempted(self) -> bool:
        """Wait for the SIGUSR2 that follows SIGTERM when Slurm pre-empts a job. A cancelled job gets none."""
        deadline = time.monotonic() + _REQUEUE_SECONDS
        while not self.stop_file.exists() and time.monotonic() < deadline:
            if signal.SIGUSR2 in signals.received:
                return True
            time.sleep(0.1)
        return False


def _exit_with(status: int) -> None:
    sys.stdout.flush()
    os._exit(status)


def _show_summary(results: list[Result]) -> None:
    counts = Counter(result.label for result in results)
    log.info(f"\nArms: {', '.join(f'{count} {label}' for label, count in counts.items())}")
    for result in results:
        if (status := result.ending.status) in FAILURES:
            lines = (result.ending.reason or "").split("\n")
            cause = lines[-1] if status == "crashed" else lines[0]  # a traceback ends with its cause
            log.info(f"  {status:9}{result.name}: {cause.split('. ')[0]}")
    scores = {result.name: result.score for result in results if result.score}
    parents = {result.parent for result in results if result.parent}
    if scores:
        best = min(scores, key=lambda name: scores[name].cost)
        log.info(f"Best {scores[best].metric}: {scores[best].value:.4f}, of {best}")
    if scores and len(parents) == 1:
        log.info(f"Compare them with: mdlm report {shlex.quote(f'sweep={parents.pop()}')}")


def _check(plan: Multirun) -> None:
    """Refuse a mistake once for the whole sweep, before anything is launched or written."""
    if (outputs.writable_folder(plan.folder, "run_dir") / "metrics.jsonl").exists():
        raise UserError(
            f"{plan.folder} is one run's folder, and a sweep needs one for all its runs. "
            f"If that run is one of them, use run_dir={plan.folder.parent}"
        )
    for key, value in settings.flat(plan.first).items():
        is_literal = key in plan.swept or (value and not str(value).startswith("${oc.env:"))
        if "submitit" in plan.launcher and is_secret(key) and is_literal:
            raise UserError(
                f"{key} looks like a secret, and submitit stores each job's config and command line. "
                f"Put it in a variable, and give the key the one value '${{oc.env:NAME}}'."
            )
    if plan.launcher.endswith("SlurmLauncher"):  # its nodes may have files and packages that are not here
        if not shutil.which("srun"):
            raise UserError(
                "This machine has no Slurm. Use a login node, or rehearse with hydra/launcher=submitit_local."
            )
    elif cluster.is_only_task() and (config := plan.resolve_first()):
        _check_first_arm(plan, config)


def _check_first_arm(plan: Multirun, config: command.Config) -> None:
    for group in ("data", "model", "optimizer", "lr_schedule"):
        check_component(config.get(group), group)
    data = instantiate(config["data"], "data")
    if hasattr(data, "check_paths"):  # a user's own class may lack it
        data.check_paths()
        if data.path is None and not config["dry_run"]:
            data.required_path()
    for key in ("init_from", "resume_from"):
        if config[key] and not plan.folder.exists():  # arms that have saved no longer need that model
            on_disk(str(config[key]), key)
    if plan.sweeper.endswith("BasicSweeper"):  # a search has not drawn its first values yet
        from mdlm.training.components import instantiate_components
        from mdlm.training.derive import with_placeholders

        instantiate_components(with_placeholders(config))
