"""One turn of an arm: it is skipped if it has ended before, and else trained and recorded."""

import functools
import itertools
import logging
import os
import signal
import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from mdlm import __version__
from mdlm.checkpoint import run_record
from mdlm.config import command, environment
from mdlm.config.multirun import Multirun
from mdlm.config.stored import read_config, restore_group
from mdlm.core.hub_client import arm_repo
from mdlm.core.locks import try_lock
from mdlm.core.metrics import HIGHER_IS_BETTER, goal_of, iter_metrics
from mdlm.core.secrets import REDACTED
from mdlm.errors import UNFINISHED, UserError
from mdlm.parallel import cluster, signals
from mdlm.sweeps import settings
from mdlm.sweeps.arm import Arm, Ending, arm_folder, arm_name, with_stored_identity
from mdlm.sweeps.process import INTERRUPTED, ending_of, run_in_child

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Score:
    metric: str
    value: float

    @property
    def cost(self) -> float:
        return -self.value if self.metric in HIGHER_IS_BETTER else self.value


@dataclass(frozen=True)
class Result:
    name: str
    ending: Ending
    parent: Path | None = None  # of the arm's folder
    skipped: bool = False
    dry_run: bool = False
    score: Score | None = None

    @property
    def label(self) -> str:
        if self.ending.status == "finished" and self.dry_run:
            return "checked"
        return f"{self.ending.status} earlier" if self.skipped else self.ending.status


@dataclass
class Trial:
    plan: Multirun
    config: command.Config
    gpus: list[str]  # shared with the trials that run at the same time
    gpu_locks: Path
    logs_to_file: bool
    should_stop: Callable[[], bool]

    def run(self) -> Result:
        overrides, choices, _ = command.job()
        stored = environment.for_storage(self.config)
        name = arm_name(stored, choices, self.plan.swept)
        fingerprint = settings.fingerprint(self.config, self.plan.swept)
        redacted = environment.overrides_for_storage(overrides)
        if redacted != overrides or REDACTED in str(stored):  # Hydra's record holds the secret
            (self.plan.folder / "multirun.yaml").unlink(missing_ok=True)
        arm = Arm(name, fingerprint, redacted, choices, stored, Ending("running"), __version__)
        try:
            arm = with_stored_identity(arm, self._folder(arm), self.plan.swept)
            with ExitStack() as locks:
                # Two commands may share an arm. The second waits here, and then finds it finished.
                names = [arm.fingerprint] if cluster.is_first_task() else []
                if acquire(self.plan.folder / ".locks", names, len(names), locks, self.should_stop) is None:
                    return Result(name, INTERRUPTED)
                folder = self._folder(arm)
                self._set_places(arm, folder)
                if not self.config["dry_run"] and (ending := self._final_ending(arm, folder)):
                    return Result(name, ending, folder.parent, skipped=True, score=_score(ending, folder))
                log.info(f"=== {name}: {'dry run' if self.config['dry_run'] else folder}")
                ending = self._train(arm, folder, overrides, locks)
                if self.config["dry_run"]:
                    return Result(name, ending, folder.parent, dry_run=True)
                return Result(name, ending, folder.parent, score=_score(ending, folder))
        except UserError as error:
            return Result(name, ending_of(error))

    def _folder(self, arm: Arm) -> Path:
        run_dir = self.config["run_dir"]
        parent = self.plan.folder if run_dir is None else Path(str(run_dir)).expanduser()
        if "run_dir" in self.plan.per_job:
            return parent
        hydras_folder = command.job().folder
        if not hydras_folder.samefile(self.plan.folder):  # hydra.sweep.subdir was set
            return parent / os.path.relpath(hydras_folder, self.plan.folder)
        return arm_folder(parent, arm.name, arm.fingerprint)

    def _set_places(self, arm: Arm, folder: Path) -> None:
        """Give the config the arm's own folders, Hub repo and tracker names."""
        config = self.config
        config["run_dir"] = str(folder)
        if config["save"]["dir"] and "save.dir" not in self.plan.per_job:
            config["save"]["dir"] = f"{config['save']['dir']}/{folder.name}"
        if config["hub"]["repo_id"] and "hub.repo_id" not in self.plan.per_job:
            config["hub"]["repo_id"] = arm_repo(config["hub"]["repo_id"], arm.name, arm.fingerprint)
        if config["name"] is None:
            config["name"] = arm.name
        if config["group"] is None:
            parts = self.plan.folder.parts
            is_default_place = len(parts) > 1 and parts[0] == "multirun"
            config["group"] = "/".join(parts[1:]) if is_default_place else self.plan.folder.resolve().name

    def _final_ending(self, arm: Arm, folder: Path) -> Ending | None:
        """Return how the arm ended before, if training it again would end the same way."""
        stored = Arm.read(folder)
        if stored is None:
            return None
        changed = _changed_keys(stored, arm)
        if stored.fingerprint != arm.fingerprint:
            raise UserError(f"{folder} holds an arm with another {changed}. Give each arm its own folder.")
        if stored.ending.status not in ("finished", "diverged"):
            return None
        if stored.release == __version__:
            self._check_data(folder)
        if changed:
            log.warning(f"{arm.name} ended earlier with another {changed}. To repeat it, delete {folder}")
        return stored.ending

    def _check_data(self, folder: Path) -> None:
        """Refuse a finished arm whose data files have been edited since it was trained."""
        from mdlm.training.resolve import downloads, open_corpus

        trained_on = run_record.setting(run_record.checkpoints_of(folder), "data")
        if not trained_on or downloads(self.config):
            return
        data = restore_group(read_config(folder), "data")
        data |= {key: self.config["data"][key] for key in ("path", "val_path") if key in data}
        if open_corpus(self.config | {"data": data, "dry_run": True}).fingerprint[:16] not in trained_on:
            raise UserError(
                f"{folder} was trained on other content than data.path has now. Name a new run_dir for the sweep, "
                "or delete that folder."
            )

    def _train(self, arm: Arm, folder: Path, overrides: list[str], locks: ExitStack) -> Ending:
        writes = cluster.is_first_task() and not self.config["dry_run"]
        train = functools.partial(_train_here, self.config, overrides)

        def record(ending: Ending) -> Ending:
            if writes:
                replace(arm, ending=ending).write(folder)
            return ending

        if cluster.is_only_task():
            gpus = acquire(self.gpu_locks, self.gpus, self._gpu_count(), locks, self.should_stop)
            if gpus is None:
                return INTERRUPTED
            record(arm.ending)
            log_file = folder / "log.txt" if self.logs_to_file and writes else None
            return record(run_in_child(train, gpus, log_file, self.should_stop))

        # Ranks that torchrun or srun started cannot regroup after a failure, so it ends the command.
        from mdlm.parallel import launch

        with launch.under_launcher(self.config["hardware"].get("nodes", 1)):
            record(arm.ending)
            try:
                return record(train())
            except Exception as error:
                record(ending_of(error))
                raise

    def _gpu_count(self) -> int:
        hardware = self.config["hardware"]
        if hardware.get("device") == "cpu":
            return 0
        processes = hardware.get("processes")
        return min(max(processes, 1) if isinstance(processes, int) else 1, len(self.gpus))


def acquire(
    folder: Path, names: list[str], count: int, held: ExitStack, should_stop: Callable[[], bool]
) -> list[str] | None:
    """Wait to lock `count` of `names` until `held` closes. Return them, or None if `should_stop` ends the wait."""
    folder.mkdir(parents=True, exist_ok=True)
    while True:
        with ExitStack() as attempt:  # all or none: two trials that each kept a part would deadlock
            free = (name for name in names if try_lock(folder / name.replace("/", "_"), attempt))
            locked = list(itertools.islice(free, count))
            if len(locked) == count:
                held.enter_context(attempt.pop_all())
                return locked
        if should_stop():
            return None
        time.sleep(0.2)


def _train_here(config: command.Config, overrides: list[str]) -> Ending:
    from mdlm.training import fit
    from mdlm.training.stopping import SIGNAL

    try:
        outcome = fit.train(config, overrides)
    except SystemExit as stop:  # the ranks were stopped before they had anything to save
        if stop.code != UNFINISHED:
            raise
        return INTERRUPTED
    stopped_by = outcome["stopped_by"]
    if not outcome["finished"]:
        return INTERRUPTED if stopped_by == SIGNAL else Ending("stopped", reason=stopped_by)
    if stopped_by:  # the signal may have reached only another rank, and the sweep must end on all
        signals.received.add(signal.SIGTERM)
    return Ending("finished", outcome["nelbo"])


def _score(ending: Ending, folder: Path) -> Score | None:
    if ending.status != "finished":
        return None
    last = deque(iter_metrics(folder), maxlen=1)
    metric = goal_of(last)
    value = ending.nelbo if metric == "val/nelbo" else last[0][metric]
    return None if value is None else Score(metric, value)


def _changed_keys(before: Arm, after: Arm) -> str:
    old = settings.flat(before.config)
    new = settings.flat(after.config)
    keys = [key for key in new | old if not settings.is_under(key, settings.LABELS)]
    changed = [key.split(".") for key in keys if old.get(key) != new.get(key)]
    return ", ".join(dict.fromkeys(".".join(parts[:2]) for parts in changed))
