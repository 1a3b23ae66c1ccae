"""One run as it was asked for: its config, the arguments that repeat it elsewhere, and its name."""

import argparse
import os
import re
import sys
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mdlm.checkpoint.run_record import RunRecord
from mdlm.cloud.wheel import files_under
from mdlm.config import command, environment
from mdlm.config.instantiate import checked
from mdlm.config.multirun import Multirun
from mdlm.core.hub_client import arm_repo, check_id
from mdlm.core.secrets import redact_overrides
from mdlm.errors import UserError
from mdlm.sweeps import arm, settings

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_SHORTEST = 600  # seconds; installing takes some of them
_STAYS_HERE = ("job", "grid", "dry_run", "run_dir")


@dataclass(frozen=True)
class JobSettings:
    """The `job` keys. conf/jobs.yaml says what each means."""

    flavor: str | None
    timeout: str | None
    bucket: str | None
    namespace: str | None
    secrets: list[str]
    packages: list[str]
    image: str
    follow: bool

    def __post_init__(self) -> None:
        if self.timeout is not None and self.seconds < _SHORTEST:
            raise UserError(
                f"job.timeout={self.timeout} must be one number and its unit, as in 90m, 1.5h or 2d, and 10m or more."
            )
        if self.bucket not in (None, "auto"):
            check_id("job.bucket", str(self.bucket))
        if self.namespace is not None and not re.fullmatch(r"\w[\w.-]*", self.namespace):
            raise UserError("job.namespace must be the name of a user or an organisation.")
        if {*self.secrets} - {"HF_TOKEN", *os.environ}:  # not shown: it may be the secret itself
            raise UserError(
                "job.secrets lists names of environment variables, and one is not set. Export it."
            )
        if any(re.search(r"://[^/]*@", package) for package in self.packages):
            raise UserError("job.packages holds an address with a login, which the job's page would show.")

    @property
    def seconds(self) -> int:
        """0 without a timeout."""
        parts = re.fullmatch(r"(\d{1,9}(?:\.\d+)?)([smhd])", self.timeout or "")
        return round(float(parts[1]) * _SECONDS[parts[2]]) if parts else 0


@dataclass(frozen=True)
class Order:
    job: JobSettings
    config: command.Config  # train's
    overrides: list[str]  # as they would be typed
    config_dir: Path | None
    folder: str  # of the run, in the bucket
    fingerprint: str


def take(config: command.Config, literal: Collection[str], sweep: Multirun | None = None) -> Order:
    """Called inside Hydra's job."""
    typed, choices, _ = command.job()
    config_dir = _config_dir()
    job, values = _settings(config.pop("job")), settings.flat(config)
    _check_places(values)
    overrides = []
    for override in typed:
        key = key_of(override)
        if key in literal and key in values and not override.startswith("~"):  # without Hydra's quotes
            if "${oc.env:" in override and environment.reference_for(config, key, values[key]):
                raise UserError(
                    f"{key} comes from the environment, and a job's page would show it. Type its value."
                )
            override = f"{override.partition('=')[0]}={settings.text(values[key])}"
        if not settings.is_under(key, _STAYS_HERE):
            overrides.append(override)
    _check_secrets(overrides, config_dir, job)
    if "grid" in choices:
        _check_repeats(config, overrides, literal)

    swept = sweep.swept if sweep else []
    fingerprint, repo = settings.fingerprint(config, swept), values.get("hub.repo_id") or None
    stem = str(repo or choices.get("recipe", "run")).rpartition("/")[2]
    folder = str(config["run_dir"] or f"{stem}_{fingerprint}")
    if sweep:
        name = arm.name_of(environment.for_storage(config), choices, swept)
        if "run_dir" not in sweep.per_job:
            parent = config["run_dir"] or choices.get("grid", "sweep")
            folder = f"{parent}/{arm.folder_of(sweep.folder, name, fingerprint).name}"
        if repo and "hub.repo_id" not in sweep.per_job:
            repo = config["hub"]["repo_id"] = arm_repo(repo, name, fingerprint)
        for key, label in (("name", name), ("group", Path(folder).parent.name)):
            overrides = with_value(overrides, key, label) if label and config[key] is None else overrides
    if repo:  # the job has no $HF_REPO_ID
        overrides = with_value(overrides, "hub.repo_id", repo)
    if not (parts := [part for part in Path(folder).parts if part not in ("/", "~")]) or ".." in parts:
        raise UserError(f"run_dir={folder} cannot name a folder in the bucket. Write as in run_dir=mine.")
    return Order(job, config, overrides, config_dir, "/".join(parts), fingerprint)


@contextmanager
def listing(sweep: Multirun) -> Iterator[dict[str, Any]]:
    """Hydra's settings for a multirun that starts nothing and leaves no folder."""
    if not sweep.launcher.endswith("BasicLauncher"):
        raise UserError("Each arm becomes a job of its own, so leave hydra/launcher out.")
    if not sweep.sweeper.endswith("BasicSweeper"):
        raise UserError(
            "A search needs each result before its next trial. List the values, as in seed=0,1,2."
        )
    with tempfile.TemporaryDirectory() as folder:
        yield {"hydra.sweep.dir": folder}


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def with_value(overrides: list[str], key: str, value: str) -> list[str]:
    typed = next((each.partition("=")[0] for each in overrides if key_of(each) == key), key)
    return [*(each for each in overrides if key_of(each) != key), f"{typed}={value}"]


def yaml_under(folder: Path) -> list[Path]:
    return [file for file in files_under(folder) if file.suffix == ".yaml"]


def _settings(group: Any) -> JobSettings:
    if not isinstance(group, dict):
        raise UserError("job is a group of keys, not a value. Set one of them, as in job.timeout=12h.")
    listed = {key: [group[key]] for key in ("secrets", "packages") if isinstance(group.get(key), str)}
    return JobSettings(**checked(JobSettings, group | listed, "job"))


def _check_places(values: dict[str, Any]) -> None:
    if values.get("data.path", "") is None:  # a dry run would take a stand-in for it
        raise UserError("data.path= is required. Name the data that the job is to train on.")
    if values.get("save.dir") is not None:
        raise UserError(
            "save.dir is a folder of this machine. A job saves to job.bucket, in the folder run_dir."
        )
    run_dir, elsewhere = values["run_dir"], values["resume_from"] or values.get("hub.repo_id")
    if run_dir and not elsewhere and RunRecord.read(Path(str(run_dir)).expanduser()).has_saved:
        raise UserError(
            f"run_dir={run_dir} has checkpoints on this machine, but names a folder in the bucket, where the job "
            f"would not find them. To continue from them, add resume_from={run_dir}; else name another run_dir."
        )


def _config_dir() -> Path | None:
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--config-dir", "-cd", type=Path)
    parser.add_argument("--config-name", "-cn", "--config-path", "-cp", dest="other")
    given, _ = parser.parse_known_args(sys.argv[1:])
    if given.other:
        raise UserError("A job starts from train's own config. Put yours in a recipe, under --config-dir.")
    return given.config_dir


def _check_secrets(overrides: list[str], config_dir: Path | None, job: JobSettings) -> None:
    for override in overrides:
        if redact_overrides(override) != override:
            raise UserError(
                f"{key_of(override)} looks like a secret, and a job's page shows its command. Put it in a variable, "
                f"and write '{override.partition('=')[0]}=${{oc.env:NAME}}' 'job.secrets=[NAME]'."
            )
    files = yaml_under(config_dir) if config_dir else []
    text = "\n".join([*overrides, *(file.read_text(errors="replace") for file in files)])
    for name in sorted({*re.findall(r"\$\{oc\.env:\s*(\w+)", text)} & os.environ.keys() - {"HF_TOKEN"}):
        if name not in job.secrets:
            raise UserError(
                f"The config reads ${name}, which the job would lack. Add 'job.secrets=[{name}]'."
            )


def _check_repeats(config: command.Config, overrides: list[str], literal: Collection[str]) -> None:
    here, there = settings.flat(config), settings.flat(command.compose("train", overrides, literal))
    unchecked = (*_STAYS_HERE, "hub.repo_id", environment.FROM_ENV)
    for key in here | there:
        if here.get(key) != there.get(key) and not settings.is_under(key, unchecked):
            raise UserError(f"{key} is set by the grid, which the job does not read. Type it as {key}=...")
