"""Train on a machine rented from Hugging Face Jobs. The same command again continues the run.

  mdlm jobs hardware=a100x4 recipe=slm388 hub.repo_id=me/model dry_run=true    the plan, the price, the hf line
  mdlm jobs hardware=a100x4 recipe=slm388 hub.repo_id=me/model
  mdlm jobs hardware=a10g data.path=book.txt job.timeout=2h                    local files go along
  mdlm jobs -m hardware=a10g optimizer=muon_adamw,adamw seed=0,1               a job for each arm

It takes train's keys, and these:
  job.flavor job.timeout job.bucket job.namespace job.secrets job.packages job.image job.follow

It follows the log, and exits with status 0 only if every job completed. docs/jobs.md explains the rest.
"""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mdlm.cloud.job_spec import choose_machine
from mdlm.cloud.request import Request, read_request
from mdlm.cloud.service import Service
from mdlm.config import command
from mdlm.config.instantiate import check_group
from mdlm.config.multirun import Multirun
from mdlm.config.overrides import TRAIN_LITERAL_KEYS
from mdlm.errors import UserError

log = logging.getLogger("mdlm.jobs")


def run(requests: list[Request]) -> None:
    """Check every request, and only then submit them all."""
    service = Service(dry=any(request.config["dry_run"] for request in requests))
    offers = service.offers()
    machines = [
        choose_machine(check_group(request.config.get("hardware"), "hardware"), request.job.flavor, offers)
        for request in requests
    ]
    from mdlm.cloud.plan import plan_jobs  # imports torch, which the mistakes above need not wait for

    with tempfile.TemporaryDirectory() as scratch:
        jobs = plan_jobs(requests, machines, service, Path(scratch))
        if service.dry:
            log.info("\nNothing was submitted. This would do the same:")
            for job in jobs:
                log.info(job.as_shell())
            return
        started = service.submit(jobs)
    if requests[0].job.follow:
        service.follow(jobs, started)


@contextmanager
def sweeping(sweep: Multirun) -> Iterator[tuple[command.Main, dict[str, Any]]]:
    """Let Hydra only list the arms, without leaving a folder."""
    if not sweep.launcher.endswith("BasicLauncher"):
        raise UserError("Each arm becomes a job of its own, so leave hydra/launcher out.")
    if not sweep.sweeper.endswith("BasicSweeper"):
        raise UserError("A search needs each result before its next trial. List values, as in seed=0,1,2.")
    requests: list[Request] = []
    with tempfile.TemporaryDirectory() as folder:
        yield lambda config: requests.append(read_request(config, sweep)), {"hydra.sweep.dir": folder}
    run(requests)


def main() -> None:
    command.run("jobs", lambda config: run([read_request(config)]), __doc__, TRAIN_LITERAL_KEYS, sweeping)


if __name__ == "__main__":
    main()
