"""From an order to a job: all that can be checked before anything is paid for, and the plan with its price."""

import importlib.metadata
import logging
import os
import re
from pathlib import Path

from huggingface_hub import Volume, get_token

from mdlm.cloud import earlier, machines, runner
from mdlm.cloud.bundle import CONFIG_DIR, FILES, Bundle, on_the_hub
from mdlm.cloud.job import BUCKET, BUNDLE, MOUNTS, Job
from mdlm.cloud.machines import Machine
from mdlm.cloud.order import Order, with_value
from mdlm.cloud.service import Service
from mdlm.config.overrides import typed_values
from mdlm.config.settings import hub_settings
from mdlm.data.cache import digest
from mdlm.data.remote import parse_address
from mdlm.errors import UserError
from mdlm.hub.repo import Repo
from mdlm.training import dry_run, summary
from mdlm.training.resolve import require_init_checkpoint, resolve
from mdlm.training.spec import RunSpec, make_spec

log = logging.getLogger(__name__)

_ENV = ("WANDB_PROJECT", "WANDB_ENTITY", "WANDB_BASE_URL", "WANDB_MODE")
_SAVING_SECONDS = 900  # training stops this long before the timeout, or a third of it if that is less
_DISK_FOR_DATA = 0.7  # the packages and the model need the rest


def plan_job(order: Order, machine: Machine, service: Service, wheel: Path) -> tuple[RunSpec, Job]:
    """The run as a dry run sees it on that machine, and its job. The slow simulation comes after the checks."""
    settings = order.job
    volumes, moved, data_bytes = _datasets(order, machine, service)
    there = {"hardware": machine.planned(order.config["hardware"]), "dry_run": True, "run_dir": None}
    require_init_checkpoint(order.config | {"dry_run": False}, typed_values(order.overrides))
    hub = hub_settings(order.config)
    if hub.repo_id and get_token():
        Repo(hub).check_access(create=False)
    resolved = resolve(order.config | there, order.overrides)
    spec = make_spec(resolved.config, resolved.corpus)
    summary.show_derived(resolved.derived)
    secrets, unknown = _secrets(order, spec), _why_hours_are_unknown(order, machine)
    if unknown and not settings.timeout:
        raise UserError(
            f"The hours cannot be planned, since {unknown}. Set job.timeout, as in job.timeout=12h."
        )
    extras = _extras(spec, machine)
    bundle = Bundle(order, wheel, extras)
    earlier.check_resume_from(spec, bundle)

    hours, steps = dry_run.show_plan(spec), spec.stream.steps
    seconds = settings.seconds or machines.timeout(hours, steps, data_bytes + bundle.size)
    stop_after = seconds - min(_SAVING_SECONDS, seconds // 3)
    service.check_token_outlasts(seconds)
    namespace = settings.namespace or service.user
    if bucket := f"{namespace}/mdlm-runs" if settings.bucket == "auto" else settings.bucket:
        if hub.private:
            service.refuse_public(bucket)
        volumes.append(Volume(type="bucket", source=bucket, mount_path=BUCKET))
    job = Job(
        name=order.folder,
        namespace=namespace,
        machine=machine,
        seconds=seconds,
        image=settings.image,
        requirements=[f"{BUNDLE}/{wheel.name}[{','.join(extras)}]", *_with_torch(settings.packages)],
        program=_program(order, bundle.values | moved, stop_after, bucket),
        bundle=bundle,
        bucket=bucket,
        volumes=volumes,
        labels=_labels(order, bucket, spec.hub.repo_id),
        env={"PYTHONUNBUFFERED": "1"} | {name: os.environ[name] for name in _ENV if name in os.environ},
        secrets=secrets,
    )
    values = [get_token(), *map(os.environ.get, secrets)]
    if any(value and len(value) > 15 and value in word for value in values for word in job.command):
        raise UserError("An argument holds a token, and a job's page shows its command. Leave it out.")
    _show(job, spec.hub.repo_id, None if unknown else hours, stop_after)
    return spec, job


def _program(order: Order, moved: dict[str, str], stop_after: int, bucket: str | None) -> list[str]:
    words = ["python", "-m", runner.__name__, f"--bundle={BUNDLE}", f"--run={order.folder}"]
    words.append(f"--stop-after={stop_after}")
    if bucket:
        words += [f"--bucket={BUCKET}", f"--bucket-id={bucket}"]
    if order.config_dir:
        words.append(f"--config-dir={CONFIG_DIR}")
    overrides = order.overrides
    for key, value in moved.items():
        overrides = with_value(overrides, key, value)
    return words + overrides


def _extras(spec: RunSpec, machine: Machine) -> list[str]:
    needed = {
        "cuda": machine.gpus,
        "trackers": spec.trackers.keys() - {"wandb"},
        "float8": spec.hardware.precision == "float8",
        "flash4": spec.hardware.sdpa == "flash4",
    }
    return [extra for extra in needed if needed[extra]]


def _with_torch(packages: list[str]) -> list[str]:
    if any(re.match(r"torch(?![\w.-])", package) for package in packages):
        return packages
    return [f"torch=={importlib.metadata.version('torch').partition('+')[0]}", *packages]


def _datasets(order: Order, machine: Machine, service: Service) -> tuple[list[Volume], dict[str, str], float]:
    """Volumes for the data on the Hub, the keys that then change, and its bytes."""
    data, volumes, moved, total = order.config["data"], [], {}, 0
    for key, address in on_the_hub(order.config).items():
        parts = parse_address(address, f"data.{key}")
        commit, size = service.dataset(parts["repo"], parts["revision"], parts["pattern"])
        total += size
        # A pattern means another thing to a local folder, so the job downloads what it matches.
        if data.get("_target_") == FILES and not parts["pattern"]:
            moved[f"data.{key}"] = mount = f"{MOUNTS}/{key.replace('path', 'dataset')}"
            volumes.append(Volume(type="dataset", source=parts["repo"], revision=commit, mount_path=mount))
    if machine.disk and total > _DISK_FOR_DATA * machine.disk:
        trouble = f"The data's {total / 1e9:,.0f} GB are too much for the {machine.disk / 1e9:,.0f} GB disk"
        if not volumes:
            raise UserError(f"{trouble} of {machine.flavor}. Rent a larger machine, or name fewer files.")
        log.warning(f"{trouble}, so it is read from its volume, which may be slow.")
    elif volumes and data.get("stage_dir") is None:
        moved["data.stage_dir"] = "staged"
    return volumes, moved, total


def _why_hours_are_unknown(order: Order, machine: Machine) -> str | None:
    trainer = order.config["trainer"]
    is_length_given = trainer["steps"] or trainer["tokens"]
    if on_the_hub(order.config) and (
        "trainer.epochs" in typed_values(order.overrides) or not is_length_given
    ):
        return "the run's length depends on data that is not downloaded here"
    if machine.gpus and not machine.accelerator:
        return f"the speed of {machine.flavor} is not known"
    return None


def _labels(order: Order, bucket: str | None, repo_id: str | None) -> dict[str, str]:
    """They tell which jobs write to the same places."""
    labels = {"name": re.sub(r"[^\w-]", "-", order.folder, flags=re.ASCII)[-100:]}
    labels |= {"mdlm-settings": order.fingerprint, "mdlm-folder": digest(bucket, order.folder)}
    return labels | ({"mdlm-repo": digest(repo_id)} if repo_id else {})


def _secrets(order: Order, spec: RunSpec) -> list[str]:
    wandb = "wandb" in spec.trackers and os.environ.get("WANDB_MODE", "online") == "online"
    if wandb and not os.environ.get("WANDB_API_KEY"):
        raise UserError(
            "tracker=wandb needs its key in the job. Export WANDB_API_KEY here; it goes as a secret."
        )
    return list(dict.fromkeys(["HF_TOKEN", *["WANDB_API_KEY"] * wandb, *order.job.secrets]))


def _show(job: Job, repo_id: str | None, hours: float | None, stop_after: int) -> None:
    summary.line("machine", f"{job.machine.flavor}, paid by {job.namespace}")
    summary.line(
        "timeout", f"{job.seconds / 3600:,.2f} hours; training saves and stops after {stop_after / 3600:,.2f}"
    )
    if (price := job.machine.price) is None:
        summary.line("price", "not known; see `hf jobs hardware`")
    else:
        planned = "" if hours is None else f"${price * hours:,.2f} for the planned hours, "
        summary.line("price", f"${price:,.2f} an hour: {planned}at most ${price * job.seconds / 3600:,.2f}")
    summary.line("sends", f"{', '.join(job.bundle.contents)} ({job.bundle.size / 1e6:,.1f} MB)")
    summary.line("secrets", ", ".join(job.secrets))
    if job.bucket:
        summary.line("folder", f"hf://buckets/{job.bucket}/{job.name}")
    elif not repo_id:
        log.warning("Nothing will outlive this job, not even its model. Set hub.repo_id or job.bucket.")
    if hours and hours * 3600 > stop_after:
        log.warning("The plan is longer than the timeout, so the run will need more than one job.")
