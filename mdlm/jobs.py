"""Train on a machine rented from Hugging Face Jobs. The same command again continues the run.

  mdlm jobs hardware=a100x4 recipe=slm388 hub.repo_id=me/model dry_run=true    the plan, the price, the hf line
  mdlm jobs hardware=a100x4 recipe=slm388 hub.repo_id=me/model
  mdlm jobs hardware=a10g data.path=book.txt job.timeout=2h                    local files go along
  mdlm jobs -m hardware=a10g optimizer=muon_adamw,adamw seed=0,1               a job for each arm

It takes train's keys, and these:
  job.flavor job.timeout job.bucket job.namespace job.secrets job.packages job.image job.follow

It follows the log, and exits with status 0 only if every job completed. docs/jobs.md explains the rest.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from mdlm.cloud import order
from mdlm.config import command
from mdlm.config.multirun import Multirun
from mdlm.config.overrides import TRAIN_LITERAL_KEYS


def one_job(config: command.Config) -> None:
    _run([order.take(config, TRAIN_LITERAL_KEYS)])


@contextmanager
def sweeping(sweep: Multirun) -> Iterator[tuple[command.Main, dict[str, Any]]]:
    """Hydra only lists the arms. None is submitted until all have been checked."""
    orders: list[order.Order] = []
    with order.listing(sweep) as hydra:
        yield lambda config: orders.append(order.take(config, TRAIN_LITERAL_KEYS, sweep)), hydra
    _run(orders)


def _run(orders: list[order.Order]) -> None:
    from mdlm.cloud import submission

    submission.run(orders)


def main() -> None:
    command.run("jobs", one_job, __doc__, TRAIN_LITERAL_KEYS, sweeping)


if __name__ == "__main__":
    main()
