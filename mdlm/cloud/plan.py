"""From requests to job specs: all that can be checked before anything is paid for, and the plan with its price."""

import logging
import math
import os
import re
from dataclasses import replace
from pathlib import Path

import torch
from huggingface_hub import Volume, get_token

from mdlm.checkpoint import resume
from mdlm.checkpoint.folders import MANIFEST, Manifest
from mdlm.cloud.bundle import CONFIG_DIR, FILES, Bundle
from mdlm.cloud.job_spec import BUNDLE_MOUNT, MOUNTS, JobSpec, Machine
from mdlm.cloud.request import Request, with_values
from mdlm.cloud.runner import SOURCE
from mdlm.cloud.service import Service
from mdlm.config.overrides import typed_values
from mdlm.data.cache import digest
from mdlm.data.remote import on_hub, parse_address
from mdlm.errors import UserError
from mdlm.hub.repo import Repo
from mdlm.parallel.devices import ACCELERATORS
from mdlm.training import dry_run, start, summary
from mdlm.training.resolve import downloads, require_init_checkpoint, resolve
from mdlm.training.spec import RunSpec, make_spec

log = logging.getLogger(__name__)

_PUBLIC_VARIABLES = ("WANDB_PROJECT", "WANDB_ENTITY", "WANDB_BASE_URL", "WANDB_MODE")
_SAVING_SECONDS = 900  # training stops this long before the timeout, or at two thirds of a short one
_DISK_FOR_DATA = 0.7  # the packages and the model need the rest


def plan_jobs(
    requests: list[Request], machines: list[Machine], service: Service, scratch: Path
) -> list[JobSpec]:
    """Check and show every request. Return the jobs of the runs that have not finished."""
    planned: list[tuple[RunSpec, JobSpec]] = []
    for request, machine in zip(requests, machines, strict=True):
        if len(requests) > 1:
            log.info(f"=== {request.folder}")
        run, job = _plan(request, machine, service, scratch)
        if any(job.destinations & other.destinations for _, other in planned):
            raise UserError(
                f"Two arms would write to the folder or the repo of {job.name}. Vary a key of train, and let "
                "run_dir and hub.repo_id name all that varies, or none of it."
            )
        planned.append((run, job))
    costs = [job.machine.price * job.timeout / 3600 for _, job in planned if job.machine.price is not None]
    if len(costs) == len(planned) > 1:
        log.info(f"=== {len(planned)} jobs: at most ${sum(costs):,.2f} in all")
    return [job for run, job in planned if service.dry or not _is_finished(run, job.bundle)]


def _plan(request: Request, machine: Machine, service: Service, scratch: Path) -> tuple[RunSpec, JobSpec]:
    volumes, moved, data_bytes = _mount_datasets(request, machine, service)
    run = _run_on(machine, request)
    secrets = _secrets(request, run)
    hours_unknown = _why_hours_are_unknown(request, run)
    if hours_unknown and not request.job.timeout:
        raise UserError(f"The hours cannot be planned, since {hours_unknown}. Set job.timeout, as in 12h.")
    bundle = Bundle(request, _extras(run, machine), scratch)
    if manifest := bundle.files.get(f"{bundle.moved.get('resume_from')}/{MANIFEST}"):
        free = ("init_from",) if run.run.resume_optimizer else ("init_from", "optimizer.")
        _refuse_changes(run, Manifest.read(manifest.parent), str(manifest.parent), "resume_from", free)

    hours = dry_run.show_plan(run)
    timeout = request.job.timeout_seconds or _timeout(hours, run.stream.steps, data_bytes + bundle.size)
    stop_after = timeout - min(_SAVING_SECONDS, timeout // 3)
    service.check_token_outlasts(timeout)
    namespace = request.job.namespace or service.account["name"]
    bucket = f"{namespace}/mdlm-runs" if request.job.bucket == "auto" else request.job.bucket
    program = ["python", f"{BUNDLE_MOUNT}/{SOURCE}", f"--bundle={BUNDLE_MOUNT}", f"--run={request.folder}"]
    program.append(f"--stop-after={stop_after}")
    if bucket:
        if run.hub.private:
            service.refuse_public(bucket)
        volumes.append(Volume(type="bucket", source=bucket, mount_path=f"{MOUNTS}/bucket"))
        program += [f"--bucket={MOUNTS}/bucket", f"--bucket-id={bucket}"]
    if request.config_dir:
        program.append(f"--config-dir={CONFIG_DIR}")
    job = JobSpec(
        name=request.folder,
        namespace=namespace,
        machine=machine,
        timeout=timeout,
        image=request.job.image,
        program=program + with_values(request.overrides, bundle.moved | moved),
        bundle=bundle,
        bucket=bucket,
        volumes=volumes,
        labels=_labels(request, bucket, run.hub.repo_id),
        env={"PYTHONUNBUFFERED": "1"}
        | {name: os.environ[name] for name in _PUBLIC_VARIABLES if name in os.environ},
        secrets=secrets,
    )
    for value in (get_token(), *map(os.environ.get, secrets)):
        if value and len(value) > 15 and value in " ".join(job.command):
            raise UserError("An argument holds a token, and a job's page shows its command. Leave it out.")
    _show(job, run, None if hours_unknown else hours, stop_after)
    return run, job


def _run_on(machine: Machine, request: Request) -> RunSpec:
    """Resolve the run as a dry run on that machine."""
    config = request.config
    require_init_checkpoint(config | {"dry_run": False}, typed_values(request.overrides))
    hardware = config["hardware"] | {
        "device": machine.device,
        "processes": machine.gpus or config["hardware"].get("processes", "auto"),
        "accelerator": next(filter(machine.has, ACCELERATORS), None),
    }
    hub = config["hub"] if get_token() else config["hub"] | {"repo_id": None}  # a dry run needs no token
    on_machine = config | {"hardware": hardware, "hub": hub, "dry_run": True, "run_dir": None}
    resolved = resolve(on_machine, request.overrides)
    run = make_spec(resolved.config | {"hub": config["hub"]}, resolved.corpus)
    summary.show_derived(resolved.derived)
    return run


def _mount_datasets(request: Request, machine: Machine, service: Service) -> tuple[list[Volume], dict, int]:
    """Return volumes for the data on the Hub, the keys that then change, and the data's bytes."""
    data = request.config["data"]
    volumes = []
    moved = {}
    size = 0
    for key, mount in (("path", f"{MOUNTS}/dataset"), ("val_path", f"{MOUNTS}/val_dataset")):
        if on_hub(str(data.get(key))):
            address = parse_address(data[key], f"data.{key}")
            repo = address["repo"]
            commit, dataset_size = service.dataset(repo, address["revision"], address["pattern"])
            size += dataset_size
            # A pattern means another thing in a local folder, so the job downloads what it matches.
            if data.get("_target_") == FILES and not address["pattern"]:
                moved[f"data.{key}"] = mount
                volumes.append(Volume(type="dataset", source=repo, revision=commit, mount_path=mount))
    if machine.disk and size > _DISK_FOR_DATA * machine.disk:
        problem = f"The data's {size / 1e9:,.0f} GB are too much for the {machine.disk / 1e9:,.0f} GB disk"
        if not volumes:
            raise UserError(f"{problem} of {machine.flavor}. Rent a larger machine, or name fewer files.")
        log.warning(f"{problem}, so it is read from its volume, which may be slow.")
    elif volumes and data.get("stage_dir") is None:
        moved["data.stage_dir"] = "staged"
    return volumes, moved, size


def _why_hours_are_unknown(request: Request, run: RunSpec) -> str | None:
    has_length = request.config["trainer"]["steps"] or request.config["trainer"]["tokens"]
    if downloads(request.config) and ("trainer.epochs" in typed_values(request.overrides) or not has_length):
        return "the run's length depends on data that is not downloaded here"
    if run.hardware.device == "cuda" and not run.hardware.accelerator:
        return "the speed of this machine's GPU is not known"
    return None


def _timeout(hours: float, steps: int, data_bytes: int) -> int:
    """Return a generous timeout in whole quarters of an hour, since only the time that is used is paid for."""
    seconds = 3 * 3600 * hours + 0.1 * steps + data_bytes / 50e6 + 1800
    return 900 * math.ceil(seconds / 900)


def _extras(run: RunSpec, machine: Machine) -> list[str]:
    needed = {
        "cuda": machine.gpus,
        "trackers": run.trackers.keys() - {"wandb"},
        "float8": run.hardware.precision == "float8",
        "flash4": run.hardware.sdpa == "flash4",
    }
    return [extra for extra in needed if needed[extra]]


def _secrets(request: Request, run: RunSpec) -> list[str]:
    names = ["HF_TOKEN"]
    if "wandb" in run.trackers and os.environ.get("WANDB_MODE", "online") == "online":
        if not os.environ.get("WANDB_API_KEY"):
            raise UserError(
                "tracker=wandb needs its key in the job. Export WANDB_API_KEY; it goes as a secret."
            )
        names.append("WANDB_API_KEY")
    return list(dict.fromkeys(names + request.job.secrets))


def _labels(request: Request, bucket: str | None, repo_id: str | None) -> dict[str, str]:
    """Return the labels by which a later command finds a job that writes to the same places."""
    labels = {
        "name": re.sub(r"[^\w-]", "-", request.folder, flags=re.ASCII)[-100:],
        "mdlm-settings": request.fingerprint,
        "mdlm-folder": digest(bucket, request.folder),
    }
    return labels | {"mdlm-repo": digest(repo_id)} if repo_id else labels


def _is_finished(run: RunSpec, bundle: Bundle) -> bool:
    """Return whether the run's repo has its final model. A repo that the job would refuse is refused here."""
    if not run.hub.repo_id:
        return False
    repo = Repo(run.hub)
    contents = repo.open()
    repo.refuse_others(contents, None)
    saved = contents.index.checkpoints
    if not saved or not (manifest := repo.manifest(contents, max(saved))):
        return False
    as_in_job = replace(run.run, init_from=bundle.moved.get("init_from", run.run.init_from))
    steps = _refuse_changes(replace(run, run=as_in_job), manifest, f"The run in {repo.id}", "hub.repo_id")
    if contents.index.model_step == steps:
        log.info(f"{repo.id} holds this run's final model. Raise trainer.steps to go on.")
    return contents.index.model_step == steps


def _refuse_changes(run: RunSpec, saved: Manifest, where: str, key: str, free: tuple[str, ...] = ()) -> int:
    """Refuse settings that differ from a checkpoint's, other than the `free` ones. Return the run's steps."""
    if run.hardware.precision == "auto":  # only the machine can tell
        free += ("hardware.precision",)
    dtype = torch.float32 if run.hardware.precision == "fp32" else torch.bfloat16
    stream, changed = start.compare(run, saved, dtype)
    changed = {name: change for name, change in changed.items() if not name.startswith(free)}
    resume.refuse_changes(changed, run.run.allow_changes, where, key)
    return stream.steps


def _show(job: JobSpec, run: RunSpec, hours: float | None, stop_after: int) -> None:
    most_hours = job.timeout / 3600
    summary.line("machine", f"{job.machine.flavor}, paid by {job.namespace}")
    summary.line("timeout", f"{most_hours:,.2f} hours; training stops after {stop_after / 3600:,.2f}")
    if (price := job.machine.price) is None:
        summary.line("price", "not known; see `hf jobs hardware`")
    else:
        planned = "" if hours is None else f"${price * hours:,.2f} for the planned hours, "
        summary.line("price", f"${price:,.2f} an hour: {planned}at most ${price * most_hours:,.2f}")
    summary.line("sends", f"{', '.join(job.bundle.contents)} ({job.bundle.size / 1e6:,.1f} MB)")
    summary.line("secrets", ", ".join(job.secrets))
    if job.bucket:
        summary.line("folder", f"hf://buckets/{job.bucket}/{job.name}")
    elif not run.hub.repo_id:
        log.warning("Nothing will outlive this job, not even its model. Set hub.repo_id or job.bucket.")
    if hours and hours * 3600 > stop_after:
        log.warning("The plan is longer than the timeout, so the run will need more than one job.")
