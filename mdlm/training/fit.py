"""A whole run: resolve the config, then build and run a trainer on every rank."""

import errno
import logging
import re
import shlex
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

import torch

from mdlm.config import command
from mdlm.config.overrides import TRAIN_LITERAL_KEYS
from mdlm.core import console
from mdlm.core.metrics import iter_metrics
from mdlm.errors import UserError
from mdlm.parallel import launch
from mdlm.parallel.world import broadcast, joined, wait_for_main
from mdlm.training import dry_run, summary
from mdlm.training.build import build
from mdlm.training.resolve import resolve
from mdlm.training.run_dir import fresh_name
from mdlm.training.spec import RunSpec, make_spec
from mdlm.training.stopping import SIGNAL

log = logging.getLogger(__name__)


class Outcome(TypedDict):
    nelbo: float | None  # the last one measured
    finished: bool
    stopped_by: str | None  # also a signal that came too late to keep the run from finishing


@dataclass(frozen=True)
class FitResult:
    dir: Path
    metrics: dict[str, Any]  # the last ones that were logged
    finished: bool  # False if it was interrupted or reached trainer.max_hours; the same call continues it


@torch.enable_grad()
def fit(*overrides: str, config_dir: str | Path | None = None) -> FitResult:
    """Train as `mdlm train` would with these overrides, as in `fit("data.path=book.txt", "trainer.steps=100")`.

    `config_dir` is a folder of your own options, as the command's --config-dir is.
    """
    if not all(isinstance(word, str) and not word.startswith("-") for word in overrides):
        raise UserError(
            'Give each override as an argument of its own, as in fit("seed=1", "model=small"). '
            "In place of --config-dir, pass config_dir=FOLDER."
        )
    console.start_logging()
    config = command.compose("train", overrides, TRAIN_LITERAL_KEYS, config_dir)
    config["run_dir"] = config["run_dir"] or fresh_name()
    outcome = train(config, list(overrides))
    folder = Path(str(config["run_dir"])).expanduser()
    metrics: dict[str, Any] = {}
    for record in iter_metrics(folder):
        metrics = record
    return FitResult(folder, metrics, outcome["finished"])


def train(config: command.Config, overrides: list[str]) -> Outcome:
    """Run a composed config, in this process or in ranks that it starts."""
    # Under a launcher, each rank would name the folder by its own clock.
    config = broadcast(config | {"run_dir": config["run_dir"] or fresh_name()})
    resolved = resolve(config, overrides, before_download=summary.show_before_download)
    spec = make_spec(resolved.config, resolved.corpus)
    summary.show_derived(resolved.derived)
    if spec.run.dry_run:
        dry_run.check_and_show(spec)
        return Outcome(nelbo=None, finished=True, stopped_by=None)
    line = ["mdlm", "train", *overrides]
    if launch.starts_processes(spec.hardware):
        return launch.start(_train_started_rank, {"config": spec.config, "command": line}, spec.hardware)
    return train_rank(spec, line)


def _train_started_rank(job: dict[str, Any]) -> Outcome:
    return train_rank(make_spec(broadcast(job["config"])), job["command"])


def train_rank(spec: RunSpec, command_line: list[str]) -> Outcome:
    started = time.monotonic()
    # `cleanup` ends last, so that no other rank is kept waiting in a collective for rank 0's last upload.
    with explain_exhaustion(), ExitStack() as cleanup, joined(spec.hardware, spec.dims) as world:
        trainer = build(spec, world, command_line, cleanup)
        trainer.stop.started = started
        trainer.run()
        outcome = Outcome(nelbo=trainer.nelbo, finished=not trainer.stopped_by, stopped_by=trainer.stopped_by)
        folder = Path(str(spec.run.run_dir)).expanduser()
        if outcome["finished"]:
            log.info(f"Done in {time.monotonic() - started:,.0f} s. The model and its curves are in {folder}")
            if trainer.stop.reason() == SIGNAL:  # a sweep must still end
                outcome["stopped_by"] = SIGNAL
        else:
            log.info(f"The run is unfinished. To continue: mdlm train {shlex.quote(f'run_dir={folder}')}")
    if not outcome["finished"]:
        wait_for_main()  # a launcher ends all ranks once one exits with an error, and rank 0 may be uploading
    return outcome


@contextmanager
def explain_exhaustion() -> Iterator[None]:
    """Running out of memory or disk is not a bug, so it gets a message that says which key to change."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not _is_out_of_memory(error) and not _is_out_of_memory(error.__cause__):  # a pipeline wraps it
            raise
        raise UserError(
            "The device ran out of memory. Lower hardware.micro_batch_size, or set "
            "hardware.activation_checkpoint=full; neither changes what is learned. "
            "dry_run=true shows what a setting needs."
        ) from None
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        place = f" at {error.filename}" if error.filename else ""
        raise UserError(
            f"{error.strerror}{place}. Make room, then run again with the same run_dir to continue from the last "
            "checkpoint."
        ) from None


def _is_out_of_memory(error: BaseException | None) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return re.search("out of memory|can't allocate memory", str(error)) is not None
