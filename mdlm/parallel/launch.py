"""Runs a function on every rank, in processes that are started here or by torchrun or srun."""

import json
import logging
import os
import signal
import sys
import tempfile
import traceback
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from mdlm.core import console
from mdlm.errors import UNFINISHED, Diverged, RankFailed, UserError
from mdlm.parallel import cluster, worker, world
from mdlm.parallel.hardware import Hardware
from mdlm.parallel.signals import on_stop_signal


def starts_processes(hardware: Hardware) -> bool:
    return hardware.ranks > 1 and cluster.place(hardware.nodes) is None


@contextmanager
def under_launcher(nodes: int) -> Iterator[None]:
    """If torchrun or srun started several ranks, let only rank 0 log, and only the first to fail show its error."""
    place = cluster.place(nodes)
    if "TORCHELASTIC_RUN_ID" in os.environ:
        # torchrun dies of the signals that it does not pass on, Slurm's usual SIGUSR1 among them.
        worker.die_with_parent(signal.SIGTERM)
    if place is None or place.size == 1:
        yield
        return
    host, port = cluster.meeting_point()
    os.environ.update(
        MASTER_ADDR=host, MASTER_PORT=str(port), RANK=str(place.rank), WORLD_SIZE=str(place.size)
    )
    os.environ.update(LOCAL_RANK=str(place.gpu), LOCAL_WORLD_SIZE=str(place.local_size))
    console.start_logging(quiet=place.rank != 0)
    try:
        yield
    except Exception as error:
        if world.is_first_to_fail():
            is_bug = not isinstance(error, UserError)
            console.error(_blame(place.rank, traceback.format_exc()) if is_bug else str(error))
        sys.stdout.flush()
        os._exit(1)  # a normal exit would wait for collectives that can no longer finish


def start(function: Callable[[Any], Any], argument: Any, hardware: Hardware) -> Any:
    """Call `function(argument)` on every rank through torch's elastic launcher. Argument and result are JSON."""
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.launcher.api import elastic_launch

    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)  # it would report every echo
    with tempfile.TemporaryDirectory(prefix="mdlm-") as folder:
        mailbox = Path(folder)
        name = f"{function.__module__}:{function.__name__}"
        job = {"function": name, "argument": argument, "path": sys.path}
        environment = dict(os.environ)
        os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "5")
        config = _launch_config(hardware, mailbox)
        for local_rank in range(config.nproc_per_node):
            (mailbox / f"{local_rank}.{worker.JOB}").write_text(json.dumps(job))
        threads = max(1, torch.get_num_threads() // config.nproc_per_node)
        os.environ.setdefault("OMP_NUM_THREADS", str(threads))  # the ranks inherit the environment
        try:
            with on_stop_signal((mailbox / worker.STOP).touch):
                elastic_launch(config, sys.executable)("-u", "-m", worker.__name__, folder, str(os.getpid()))
        except ChildFailedError as failed:
            if not (mailbox / worker.RESULT).exists():
                exits = {rank: failure.exitcode for rank, failure in failed.failures.items()}
                raise _first_failure(mailbox, exits) from None
        finally:
            os.environ.clear()
            os.environ.update(environment)
        return json.loads((mailbox / worker.RESULT).read_bytes())["result"]


def _launch_config(hardware: Hardware, mailbox: Path) -> Any:
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
    from torch.distributed.launcher.api import LaunchConfig

    options: dict[str, Any] = {
        "max_restarts": 0,
        "logs_specs": DefaultLogsSpecs(log_dir=str(mailbox / "logs")),
        "signals_to_handle": "SIGQUIT",  # the others ask for a checkpoint, however long that takes
    }
    node = cluster.node_rank(hardware.nodes)
    if node is None:
        options.update(rdzv_backend="c10d", rdzv_endpoint="localhost:0", local_addr="localhost")
        return LaunchConfig(1, 1, hardware.ranks, run_id=uuid.uuid4().hex, **options)
    host, port = cluster.meeting_point()
    options.update(rdzv_backend="static", rdzv_endpoint=f"{host}:{port}", rdzv_configs={"rank": node})
    return LaunchConfig(hardware.nodes, hardware.nodes, hardware.per_node, run_id="mdlm", **options)


def _first_failure(mailbox: Path, exits: dict[int, int]) -> BaseException:
    error = json.loads((mailbox / worker.ERROR).read_bytes()) if (mailbox / worker.ERROR).exists() else None
    if error and error["mendable"]:
        return (Diverged if error["diverged"] else UserError)(error["text"])
    # A rank that dies by a signal reports nothing itself, and the others then report a broken connection.
    for rank, code in exits.items():
        if code == -signal.SIGUSR1:  # asked to stop when there was nothing to save
            return SystemExit(UNFINISHED)
        if code == -signal.SIGKILL:
            return UserError(
                f"Rank {rank} was killed (SIGKILL), most often because the machine ran out of memory. "
                "Lower hardware.micro_batch_size or hardware.processes, and run again with the same run_dir."
            )
        if code in (-signal.SIGSEGV, -signal.SIGBUS):
            return RankFailed(_blame(rank, signal.Signals(-code).name))
    if error:
        return RankFailed(_blame(error["rank"], error["text"]))
    if (mailbox / worker.STOP).exists():  # and the ranks got the signal directly too
        return SystemExit(UNFINISHED)
    return RankFailed(f"Ranks ended without a message. Exit codes by rank: {exits}")


def _blame(rank: int, text: str) -> str:
    return f"Rank {rank} failed:\n{text}"
