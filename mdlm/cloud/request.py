"""One run as `mdlm jobs` was asked for it: its config, the overrides that repeat it elsewhere, and its folder."""

import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mdlm.checkpoint.run_record import RunRecord
from mdlm.cloud.runner import files_under
from mdlm.config import command, environment
from mdlm.config.instantiate import check_group, checked
from mdlm.config.multirun import Multirun, parse_flags
from mdlm.config.overrides import TRAIN_LITERAL_KEYS
from mdlm.core.hub_client import arm_repo, check_id
from mdlm.core.secrets import redact_overrides
from mdlm.errors import UserError
from mdlm.sweeps import settings
from mdlm.sweeps.arm import arm_folder, arm_name

_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_LOCAL_KEYS = ("job", "grid", "dry_run", "run_dir")  # the job does not get these


@dataclass(frozen=True)
class JobSettings:
    """The `job` keys, which conf/jobs.yaml explains."""

    flavor: str | None
    timeout: str | None
    bucket: str | None
    namespace: str | None
    secrets: list[str]
    packages: list[str]
    image: str
    follow: bool

    def __post_init__(self) -> None:
        if self.timeout is not None and self.timeout_seconds < 600:  # installing takes some of them
            raise UserError(
                f"job.timeout={self.timeout} must be one number and its unit, as in 90m, 1.5h or 2d, and 10m or more."
            )
        if self.bucket not in (None, "auto"):
            check_id("job.bucket", str(self.bucket))
        if self.namespace is not None and not re.fullmatch(r"\w[\w.-]*", self.namespace):
            raise UserError("job.namespace must be the name of a user or an organisation.")
        if {*self.secrets} - {"HF_TOKEN", *os.environ}:  # not shown: it may be the secret itself
            raise UserError("job.secrets lists names of environment variables, and one is not set.")
        if any(re.search(r"://[^/]*@", package) for package in self.packages):
            raise UserError("job.packages holds an address with a login, which the job's page would show.")

    @property
    def timeout_seconds(self) -> int:
        parts = re.fullmatch(r"(\d{1,9}(?:\.\d+)?)([smhd])", self.timeout or "")
        return round(float(parts[1]) * _UNIT_SECONDS[parts[2]]) if parts else 0


@dataclass(frozen=True)
class Request:
    job: JobSettings
    config: command.Config  # train's
    overrides: list[str]  # as they would be typed
    config_dir: Path | None
    folder: str  # of the run, in the bucket
    fingerprint: str


def read_request(config: command.Config, sweep: Multirun | None = None) -> Request:
    """Return the request of the Hydra job that is running."""
    typed, choices, _ = command.job()
    flags, _ = parse_flags(sys.argv[1:])
    if flags.config_name or flags.config_path:
        raise UserError("A job starts from train's own config. Put yours in a recipe, under --config-dir.")
    job = _job_settings(check_group(config.pop("job"), "job"))
    _check_places(config)
    overrides = [_unquoted(word, config) for word in typed if not settings.is_under(_key(word), _LOCAL_KEYS)]
    _check_secrets(overrides, flags.config_dir, job)
    if "grid" in choices:
        _check_grid(config, overrides)

    fingerprint = settings.fingerprint(config, sweep.swept if sweep else [])
    hub = config["hub"]
    stem = str(hub["repo_id"] or choices.get("recipe", "run")).rpartition("/")[2]
    folder = Path(str(config["run_dir"] or f"{stem}_{fingerprint}"))
    if sweep:
        name = arm_name(environment.for_storage(config), choices, sweep.swept)
        if "run_dir" not in sweep.per_job:
            parent = Path(str(config["run_dir"] or choices.get("grid", "sweep")))
            folder = parent / arm_folder(sweep.folder, name, fingerprint).name
        if hub["repo_id"] and "hub.repo_id" not in sweep.per_job:
            hub["repo_id"] = arm_repo(hub["repo_id"], name, fingerprint)
        for key, label in (("name", name), ("group", folder.parent.name)):
            if label and config[key] is None:
                overrides = with_values(overrides, {key: label})
    if hub["repo_id"]:  # the job has no $HF_REPO_ID
        overrides = with_values(overrides, {"hub.repo_id": hub["repo_id"]})
    parts = [part for part in folder.parts if part not in ("/", "~")]
    if not parts or ".." in parts:
        raise UserError(f"run_dir={folder} cannot name a folder in the bucket. Write as in run_dir=mine.")
    return Request(job, config, overrides, flags.config_dir, "/".join(parts), fingerprint)


def with_values(overrides: list[str], values: dict[str, str]) -> list[str]:
    """Set keys among `overrides`. One that was typed keeps its `+`."""
    typed = {_key(word): word.partition("=")[0] for word in overrides}
    kept = [word for word in overrides if _key(word) not in values]
    return kept + [f"{typed.get(key, key)}={value}" for key, value in values.items()]


def yaml_under(folder: Path | None) -> list[Path]:
    return [file for file in files_under(folder) if file.suffix == ".yaml"] if folder else []


def _key(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def _job_settings(group: dict[str, Any]) -> JobSettings:
    lists = {key: [group[key]] for key in ("secrets", "packages") if isinstance(group.get(key), str)}
    return JobSettings(**checked(JobSettings, group | lists, "job"))


def _unquoted(override: str, config: command.Config) -> str:
    """Remove the quotes that Hydra needed around a path or a name, since the job's command adds them again."""
    key = _key(override)
    values = settings.flat(config)
    if key not in TRAIN_LITERAL_KEYS or key not in values:
        return override
    if "${oc.env:" in override and environment.reference_for(config, key, values[key]):
        raise UserError(f"{key} comes from the environment, and a job's page would show it. Type its value.")
    return f"{override.partition('=')[0]}={settings.text(values[key])}"


def _check_places(config: command.Config) -> None:
    if settings.flat(config).get("data.path", "") is None:  # the dry run would use a synthetic corpus
        raise UserError("data.path= is required. Name the data that the job is to train on.")
    if config["save"]["dir"] is not None:
        raise UserError("save.dir is a folder of this machine. A job saves to job.bucket, under run_dir.")
    run_dir = config["run_dir"]
    continues_elsewhere = config["resume_from"] or config["hub"]["repo_id"]
    if run_dir and not continues_elsewhere and RunRecord.read(Path(str(run_dir)).expanduser()).has_saved:
        raise UserError(
            f"run_dir={run_dir} has checkpoints on this machine, but names a folder in the bucket, where the job "
            f"would not find them. To continue from them, add resume_from={run_dir}; else name another run_dir."
        )


def _check_secrets(overrides: list[str], config_dir: Path | None, job: JobSettings) -> None:
    for override in overrides:
        if redact_overrides(override) != override:
            raise UserError(
                f"{_key(override)} looks like a secret, and a job's page shows its command. Put it in a variable, "
                f"and write '{override.partition('=')[0]}=${{oc.env:NAME}}' 'job.secrets=[NAME]'."
            )
    text = "\n".join([*overrides, *(file.read_text(errors="replace") for file in yaml_under(config_dir))])
    for name in re.findall(r"\$\{oc\.env:\s*(\w+)", text):
        if name in os.environ and name not in ("HF_TOKEN", *job.secrets):
            raise UserError(
                f"The config reads ${name}, which the job would lack. Add 'job.secrets=[{name}]'."
            )


def _check_grid(config: command.Config, overrides: list[str]) -> None:
    here = settings.flat(config)
    there = settings.flat(command.compose("train", overrides, TRAIN_LITERAL_KEYS))
    ignored = (*_LOCAL_KEYS, "hub.repo_id", environment.FROM_ENV)
    for key in here | there:
        if here.get(key) != there.get(key) and not settings.is_under(key, ignored):
            raise UserError(f"{key} is set by the grid, which the job does not read. Type it as {key}=...")
