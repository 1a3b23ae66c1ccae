"""What becomes of one arm: it is passed over, or trained and recorded."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from mdlm import __version__
from mdlm.checkpoint import run_record
from mdlm.config import command, environment
from mdlm.config.multirun import Multirun
from mdlm.config.stored import read_config, restore_group
from mdlm.core.hub_client import arm_repo
from mdlm.core.secrets import REDACTED
from mdlm.errors import UserError
from mdlm.parallel import cluster
from mdlm.sweeps import locks, process, settings
from mdlm.sweeps.arm import Arm, Ending, folder_of, from_earlier_release, name_of
from mdlm.sweeps.summary import Line

log = logging.getLogger(__name__)


@dataclass
class Job:
    plan: Multirun
    config: command.Config
    mailbox: Path
    gpus: list[str]  # that it shares with other jobs
    beside_others: bool  # on one terminal
    stopping: Callable[[], bool]

    def run(self) -> Line:
        config, (overrides, choices, _) = self.config, command.job()
        stored, swept = environment.for_storage(config), self.plan.swept
        name, fingerprint = name_of(stored, choices, swept), settings.fingerprint(config, swept)
        stored_overrides = environment.overrides_for_storage(overrides)
        if stored_overrides != overrides or REDACTED in str(stored):  # Hydra's record holds the secret
            (self.plan.folder / "multirun.yaml").unlink(missing_ok=True)
        arm = Arm(name, fingerprint, stored_overrides, choices, stored, Ending("running"), __version__)
        try:
            arm = from_earlier_release(arm, self._folder(arm))
            with self._turn(arm) as mine:
                if not mine:
                    return Line(name, process.INTERRUPTED)
                folder = self._place(arm)
                if not config["dry_run"] and (earlier := self._settled(arm, folder)):
                    return Line(name, earlier, str(folder.parent), skipped=True)
                log.info(f"=== {name}: {'dry run' if config['dry_run'] else folder}")
                return Line(name, self._train(arm, folder, overrides), str(folder.parent))
        except UserError as error:
            return Line(name, process.ending_of(error))

    @contextmanager
    def _turn(self, arm: Arm) -> Iterator[bool]:
        """Two commands may share an arm. The second waits, and then finds it finished."""
        if not cluster.is_first_task():
            yield True
            return
        with locks.taken(self.plan.folder / ".locks", [arm.fingerprint], 1, self.stopping) as held:
            yield bool(held)

    def _folder(self, arm: Arm) -> Path:
        run_dir, plan, hydras = self.config["run_dir"], self.plan, command.job().folder
        parent = plan.folder if run_dir is None else Path(str(run_dir)).expanduser()
        if "run_dir" in plan.per_job:
            return parent
        if not hydras.samefile(plan.folder):
            return parent / os.path.relpath(hydras, plan.folder)  # hydra.sweep.subdir was set
        return folder_of(parent, arm.name, arm.fingerprint)

    def _place(self, arm: Arm) -> Path:
        """Give the config the arm's own folders and names."""
        config, plan, folder = self.config, self.plan, self._folder(arm)
        config["run_dir"] = str(folder)
        if "save.dir" not in plan.per_job and settings.flat(config).get("save.dir") is not None:
            config["save"]["dir"] = f"{config['save']['dir']}/{folder.name}"
        if "hub.repo_id" not in plan.per_job and (repo := settings.flat(config).get("hub.repo_id")):
            config["hub"]["repo_id"] = arm_repo(repo, arm.name, arm.fingerprint)
        group = "/".join(plan.folder.parts[1:]) if plan.folder.parts[:1] == ("multirun",) else ""
        for key, value in (("name", arm.name), ("group", group or plan.folder.resolve().name)):
            if key in config and config[key] is None:
                config[key] = value
        return folder

    def _settled(self, arm: Arm, folder: Path) -> Ending | None:
        """How the arm ended before, if training it again would end the same way."""
        earlier = Arm.read(folder)
        if earlier is None:
            return None
        was, now = settings.flat(earlier.config), settings.flat(arm.config)
        changed = [
            key
            for key in now | was
            if was.get(key) != now.get(key) and not settings.is_under(key, settings.LABELS)
        ]
        differs = ", ".join(dict.fromkeys(".".join(key.split(".")[:2]) for key in changed))
        if earlier.fingerprint != arm.fingerprint:
            raise UserError(f"{folder} holds an arm with another {differs}. Give each arm its own folder.")
        if earlier.ending.status not in ("finished", "diverged"):
            return None
        if earlier.release == __version__:
            self._check_data(folder)
        if changed:
            log.warning(f"{arm.name} ended earlier with another {differs}. To repeat it, delete {folder}")
        return earlier.ending

    def _check_data(self, folder: Path) -> None:
        """An arm's settings name its files, which may have been edited since it was trained."""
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

    def _train(self, arm: Arm, folder: Path, overrides: list[str]) -> Ending:
        records = cluster.is_first_task() and not self.config["dry_run"]

        def record(ending: Ending) -> Ending:
            if records:
                replace(arm, ending=ending).write(folder)
            return ending

        hardware = self.config["hardware"]
        if not cluster.is_only_task():  # ranks that a launcher joined cannot regroup after a failure
            from mdlm.parallel import launch

            with launch.under_launcher(hardware.get("nodes", 1)):
                record(arm.ending)
                try:
                    return record(process.train_here(self.config, overrides))
                except Exception as error:
                    record(process.ending_of(error))
                    raise

        with ExitStack() as stack:
            gpus: list[str] = []
            if self.gpus and hardware.get("device") != "cpu":
                wanted = hardware.get("processes")
                count = min(wanted, len(self.gpus)) if isinstance(wanted, int) and wanted > 0 else 1
                if not (
                    gpus := stack.enter_context(locks.taken(self.mailbox, self.gpus, count, self.stopping))
                ):
                    return process.INTERRUPTED
            record(arm.ending)
            output = folder / "log.txt" if self.beside_others and records else None
            return record(process.train_apart(self.config, overrides, gpus, output, self.stopping))
