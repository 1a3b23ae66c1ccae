"""The `jobs` command from its orders to its exit: check them all, submit them all, follow each."""

import logging
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from huggingface_hub import JobInfo

from mdlm.cloud import machines
from mdlm.cloud.job import Job
from mdlm.cloud.order import Order
from mdlm.cloud.service import Service
from mdlm.cloud.wheel import write_wheel
from mdlm.core.hub_client import HubError
from mdlm.errors import UserError

if TYPE_CHECKING:
    from mdlm.training.spec import RunSpec

log = logging.getLogger(__name__)


def run(orders: list[Order]) -> None:
    service = Service(dry=any(order.config["dry_run"] for order in orders))
    with tempfile.TemporaryDirectory() as scratch:
        planned = _planned(orders, service, Path(scratch))
        if service.dry:
            log.info("\nNothing was submitted. This would do the same:")
            for _, job in planned:
                log.info(job.shell())
            return
        started = _submitted(planned, service)
    if orders[0].job.follow:
        _follow(started, service)


def _planned(orders: list[Order], service: Service, scratch: Path) -> list[tuple["RunSpec", Job]]:
    rented = [
        machines.choose(each.config.get("hardware"), each.job.flavor, service.offers) for each in orders
    ]

    from mdlm.cloud.planning import plan_job  # waits for torch, unlike the mistakes above

    wheel = write_wheel(scratch)
    planned: list[tuple[RunSpec, Job]] = []
    for order, machine in zip(orders, rented, strict=True):
        if len(orders) > 1:
            log.info(f"=== {order.folder}")
        spec, job = plan_job(order, machine, service, wheel)
        if any(job.places & other.places for _, other in planned):
            raise UserError(
                f"Two arms would write to the folder or the repo of {job.name}. Vary a key of train, and let "
                "run_dir and hub.repo_id name all that varies, or none of it."
            )
        planned.append((spec, job))
    if len(planned) > 1 and all(machine.price is not None for machine in rented):
        most = sum((job.machine.price or 0) * job.seconds / 3600 for _, job in planned)
        log.info(f"=== {len(planned)} jobs: at most ${most:,.2f} in all")
    return planned


def _submitted(planned: list[tuple["RunSpec", Job]], service: Service) -> list[tuple[Job, JobInfo]]:
    """None is submitted until the service and the repos have been asked about all."""
    from mdlm.cloud.earlier import is_finished

    wanted, started = [], []
    for spec, job in planned:
        if not (running := service.running(job)) and is_finished(spec, job.bundle):
            log.info(f"{spec.hub.repo_id} holds this run's final model. Raise trainer.steps to go on.")
        else:
            wanted.append((job, running))
    for job, running in wanted:
        started.append((job, info := running or service.submit(job)))
        log.info(f"{'Already running' if running else 'Submitted'} {job.name}: {info.url}")
    return started


def _follow(started: list[tuple[Job, JobInfo]], service: Service) -> None:
    failures = []
    for index, (job, info) in enumerate(started):
        try:
            status = service.follow(job, info).status
        except (KeyboardInterrupt, HubError):
            left = "; ".join(
                f"hf jobs cancel {each.id} --namespace {its.namespace}" for its, each in started[index:]
            )
            log.warning(
                f"The work goes on, and is paid for. To follow it, repeat this command. To end it: {left}"
            )
            raise
        outcome = f"{job.name} ended as {status.stage}{f' ({status.message})' if status.message else ''}"
        log.info(f"=== {outcome}")
        if status.stage != "COMPLETED":
            failures.append(f"{outcome}: {info.url}")
    if failures:
        raise UserError(
            "\n".join([*failures, "The same command continues from the last checkpoint, if one was kept."])
        )
