"""From an order to a job: all that can be checked before anything is paid for, and the plan with its price."""

import importlib.metadata
import logging
import os
import re
from pathlib import Path

import torch
from huggingface_hub import Volume, get_token

from mdlm.checkpoint import resume
from mdlm.checkpoint.folders import MANIFEST, Manifest
from mdlm.cloud import machines, runner
from mdlm.cloud.bundle import CONFIG_DIR, FILES, Bundle
from mdlm.cloud.job import BUCKET, BUNDLE, MOUNTS, Job
from mdlm.cloud.machines import Machine
from mdlm.cloud.order import Order, with_value
from mdlm.cloud.service import Service
from mdlm.data.cache import digest
from mdlm.data.hub import on_hub, parse_address
from mdlm.errors import UserError
from mdlm.hub.repo import Repo
from mdlm.run import dry, entry, plan, start
from mdlm.run.setup import Setup

log = logging.getLogger(__name__)

_ENV = ("WANDB_PROJECT", "WANDB_ENTITY", "WANDB_BASE_URL", "WANDB_MODE")
_SAVING_SECONDS = 900  # training stops this long before the timeout, or a third of it if that is less
_DISK_FOR_DATA = 0.7  # the packages and the model need the rest


def checked(order: Order, service: Service) -> tuple[Setup, Machine]:
    """The run as a dry run sees it on the machine that would be rented."""
    if not isinstance(hardware := order.config.get("hardware"), dict):
        raise UserError("Say which machine to rent, as in hardware=a100.")
    machine = machines.choose(hardware, order.job.flavor, service.offers)
    config = order.config | {"hardware": machine.planned(hardware), "dry_run": True, "run_dir": None}
    return entry.checked_setup(config, order.overrides), machine


def plan_job(order: Order, setup: Setup, machine: Machine, service: Service, wheel: Path) -> Job:
    settings, hours, stream = order.job, dry.dry_run(setup), setup.make_stream()
    extras = [
        "parquet",
        *["cuda"] * bool(machine.gpus),
        *["trackers"] * bool(setup.trackers.keys() - {"wandb"}),
    ]
    bundle = Bundle(order, wheel, extras)
    _check_resume(setup, bundle)
    volumes, moved, data_bytes = _datasets(order, machine, service)
    overrides = order.overrides
    for key, value in (bundle.values | moved).items():
        overrides = with_value(overrides, key, value)

    guess = _why_hours_are_unknown(setup, machine)
    if guess and not settings.timeout:
        raise UserError(
            f"The hours cannot be planned, since {guess}. Set job.timeout, as in job.timeout=12h."
        )
    seconds = settings.seconds or machines.timeout(hours, stream.steps, data_bytes + bundle.size)
    stop_after = seconds - min(_SAVING_SECONDS, seconds // 3)

    namespace = settings.namespace or service.user
    bucket = f"{namespace}/mdlm-runs" if settings.bucket == "auto" else settings.bucket
    program = ["python", "-m", runner.__name__, f"--bundle={BUNDLE}", f"--run={order.folder}"]
    program += [f"--stop-after={stop_after}", *[f"--bucket={BUCKET}"] * bool(bucket)]
    program += [f"--config-dir={CONFIG_DIR}"] * bool(order.config_dir) + overrides
    if bucket:
        volumes.append(Volume(type="bucket", source=bucket, mount_path=BUCKET))
    pins = [f"torch=={importlib.metadata.version('torch').partition('+')[0]}"]
    pins *= not any(re.match(r"torch(?![\w.-])", package) for package in settings.packages)
    job = Job(
        name=order.folder,
        namespace=namespace,
        machine=machine,
        seconds=seconds,
        hours=None if guess else hours,
        image=settings.image,
        requirements=[f"{BUNDLE}/{wheel.name}[{','.join(extras)}]", *pins, *settings.packages],
        program=program,
        bundle=bundle,
        bucket=bucket,
        volumes=volumes,
        labels=_labels(order, bucket, setup.hub.repo_id),
        env={"PYTHONUNBUFFERED": "1"} | {name: os.environ[name] for name in _ENV if name in os.environ},
        secrets=_secrets(order, setup),
    )
    values = [get_token(), *map(os.environ.get, job.secrets)]
    if any(value and len(value) > 15 and value in word for value in values for word in job.command):
        raise UserError("An argument holds a token, and a job's page shows its command. Leave it out.")
    _show(job, setup.hub.repo_id, stop_after)
    return job


def is_finished(setup: Setup, job: Job) -> bool:
    """Whether the run's repo has its final model. A repo that the job would refuse is refused now."""
    if not setup.hub.repo_id:
        return False
    repo = Repo(setup.hub)
    contents = repo.open()
    repo.refuse_others(contents, None)
    if not contents.index.checkpoints or not (
        manifest := repo.manifest(contents, max(contents.index.checkpoints))
    ):
        return False
    steps, changed = _changes(setup, manifest)
    if moved := job.bundle.values.get("init_from"):
        changed["init_from"] = f"{manifest.settings.get('init_from')} -> {moved}"
        if manifest.settings.get("init_from") == moved:
            del changed["init_from"]
    resume.refuse_changes(changed, setup.run.allow_changes, f"The run in {repo.id}", "hub.repo_id")
    return contents.index.model_step == steps


def _check_resume(setup: Setup, bundle: Bundle) -> None:
    if file := bundle.files.get(f"{bundle.values.get('resume_from')}/{MANIFEST}"):
        _, changed = _changes(setup, Manifest.read(file.parent))
        free = ("init_from",) if setup.run.resume_optimizer else ("init_from", "optimizer.")
        changed = {key: change for key, change in changed.items() if not key.startswith(free)}
        resume.refuse_changes(changed, setup.run.allow_changes, file.parent, "resume_from")


def _changes(setup: Setup, manifest: Manifest) -> tuple[int, dict[str, str]]:
    """The run's steps, and how it differs from a checkpoint, as far as can be told away from the machine."""
    dtype = torch.float32 if setup.hardware.precision == "fp32" else torch.bfloat16
    stream, changed = start.compare(setup, manifest, dtype)
    if setup.hardware.precision == "auto":
        changed.pop("hardware.precision", None)
    if _reads_the_hub(setup):
        changed.pop("data", None)
        if setup.trainer.epochs:
            changed.pop(resume.STEPS, None)
    return stream.steps, changed


def _datasets(order: Order, machine: Machine, service: Service) -> tuple[list[Volume], dict[str, str], float]:
    """Volumes for the data on the Hub, the keys that then change, and its bytes."""
    data, volumes, moved, total = order.config["data"], [], {}, 0
    for key in ("path", "val_path"):
        if not on_hub(address := str(data.get(key))):
            continue
        parts = parse_address(address, f"data.{key}")
        commit, size = service.dataset(parts["repo"], parts["revision"], parts["pattern"])
        total += size
        # A pattern means another thing to a local folder, so the job downloads what it matches.
        if data["_target_"] == FILES and not parts["pattern"]:
            moved[f"data.{key}"] = mount = f"{MOUNTS}/{key.replace('path', 'dataset')}"
            volumes.append(Volume(type="dataset", source=parts["repo"], revision=commit, mount_path=mount))
    if machine.disk and total > _DISK_FOR_DATA * machine.disk:
        trouble = f"The data's {total / 1e9:,.0f} GB are too much for the {machine.disk / 1e9:,.0f} GB disk"
        if not volumes:
            raise UserError(f"{trouble} of {machine.flavor}. Rent a larger machine, or name fewer files.")
        log.warning(f"{trouble}, so it is read from its volume, which may be slow.")
    elif volumes and data["stage_dir"] is None:
        moved["data.stage_dir"] = "staged"
    return volumes, moved, total


def _reads_the_hub(setup: Setup) -> bool:
    return any(on_hub(str(setup.config["data"].get(key))) for key in ("path", "val_path"))


def _why_hours_are_unknown(setup: Setup, machine: Machine) -> str | None:
    if setup.trainer.epochs and _reads_the_hub(setup):
        return "trainer.epochs depends on data that is not downloaded here"
    if machine.gpus and not machine.accelerator:
        return f"the speed of {machine.flavor} is not known"
    return None


def _labels(order: Order, bucket: str | None, repo_id: str | None) -> dict[str, str]:
    """They tell which jobs write to the same places."""
    labels = {"name": re.sub(r"[^\w-]", "-", order.folder, flags=re.ASCII)[-100:]}
    labels |= {"mdlm-settings": order.fingerprint, "mdlm-folder": digest(bucket, order.folder)}
    return labels | ({"mdlm-repo": digest(repo_id)} if repo_id else {})


def _secrets(order: Order, setup: Setup) -> list[str]:
    wandb = "wandb" in setup.trackers and os.environ.get("WANDB_MODE", "online") == "online"
    if wandb and not os.environ.get("WANDB_API_KEY"):
        raise UserError(
            "tracker=wandb needs its key in the job. Export WANDB_API_KEY here; it goes as a secret."
        )
    return list(dict.fromkeys(["HF_TOKEN", *["WANDB_API_KEY"] * wandb, *order.job.secrets]))


def _show(job: Job, repo_id: str | None, stop_after: int) -> None:
    plan.line("machine", f"{job.machine.flavor}, paid by {job.namespace}")
    plan.line(
        "timeout", f"{job.seconds / 3600:,.2f} hours; training saves and stops after {stop_after / 3600:,.2f}"
    )
    if (price := job.machine.price) is None:
        plan.line("price", "not known; see `hf jobs hardware`")
    else:
        planned = "" if job.hours is None else f"${price * job.hours:,.2f} for the planned hours, "
        plan.line("price", f"${price:,.2f} an hour: {planned}at most ${price * job.seconds / 3600:,.2f}")
    plan.line("sends", f"{', '.join(job.bundle.contents)} ({job.bundle.size / 1e6:,.1f} MB)")
    plan.line("secrets", ", ".join(job.secrets))
    if job.bucket:
        plan.line("folder", f"hf://buckets/{job.bucket}/{job.name}")
    elif not repo_id:
        log.warning("Nothing will outlive this job, not even its model. Set hub.repo_id or job.bucket.")
    if job.hours and job.hours * 3600 > stop_after:
        log.warning("The plan is longer than the timeout, so the run will need more than one job.")
