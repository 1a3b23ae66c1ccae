"""The `jobs` command from its orders to its exit: check them all, submit them all, follow each."""

import logging
import tempfile
from pathlib import Path

from huggingface_hub import JobInfo

from mdlm.cloud import planning
from mdlm.cloud.job import Job
from mdlm.cloud.order import Order
from mdlm.cloud.service import Service
from mdlm.cloud.wheel import write_wheel
from mdlm.errors import UserError
from mdlm.hub.client import HubError
from mdlm.run.setup import Setup

log = logging.getLogger(__name__)


def run(orders: list[Order]) -> None:
    service = Service(dry=any(order.config["dry_run"] for order in orders))
    with tempfile.TemporaryDirectory() as scratch:
        planned = _planned(orders, service, write_wheel(Path(scratch)))
        if service.dry:
            log.info("\nNothing was submitted. This would do the same:")
            for _, job in planned:
                log.info(job.shell())
            return
        wanted = []
        for setup, job in planned:
            if not (running := service.running(job)) and planning.is_finished(setup, job):
                log.info(f"{setup.hub.repo_id} holds this run's final model. Raise trainer.steps to go on.")
            else:
                wanted.append((job, running))
        started = []
        for job, running in wanted:
            started.append((job, info := running or service.submit(job)))
            log.info(f"{'Already running' if running else 'Submitted'} {job.name}: {info.url}")
    if orders[0].job.follow:
        _follow(started, service)


def _planned(orders: list[Order], service: Service, wheel: Path) -> list[tuple[Setup, Job]]:
    planned: list[tuple[Setup, Job]] = []
    for order in orders:
        if len(orders) > 1:
            log.info(f"=== {order.folder}")
        setup, machine = planning.checked(order, service)
        job = planning.plan_job(order, setup, machine, service, wheel)
        if any(job.places & other.places for _, other in planned):
            raise UserError(
                f"Two arms would write to the folder or the repo of {job.name}. Vary a key of train, and let "
                "run_dir and hub.repo_id name all that varies, or none of it."
            )
        planned.append((setup, job))
    if len(planned) > 1 and all(job.machine.price is not None for _, job in planned):
        most = sum((job.machine.price or 0) * job.seconds / 3600 for _, job in planned)
        log.info(f"=== {len(planned)} jobs: at most ${most:,.2f} in all")
    return planned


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
