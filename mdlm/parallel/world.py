"""The ranks of a run: how they join, their collectives, and a watchdog for those that fall behind."""

import datetime
import functools
import itertools
import json
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from mdlm.core import console
from mdlm.errors import UserError
from mdlm.parallel import cluster, devices, worker
from mdlm.parallel.hardware import Hardware
from mdlm.parallel.mesh import Meshes, ParallelDims

T = TypeVar("T")

# Long, since a rank may wait for another that is tokenising a corpus. A dead or frozen rank is noticed sooner.
_PATIENCE = datetime.timedelta(hours=2)
_HEARTBEAT_SECONDS = 2.0
_WARN_AFTER_SECONDS = 30.0
_uses_of_store = itertools.count()


@dataclass(frozen=True)
class DistContext:
    device: torch.device
    rank: int = 0
    dims: ParallelDims = field(default_factory=ParallelDims)
    local_size: int = 1  # ranks on this node
    meshes: Meshes | None = None
    host_group: dist.ProcessGroup | None = None  # for values on the host: it never waits for a GPU
    watchdog: "Watchdog | None" = None

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def size(self) -> int:
        return self.dims.ranks

    @property
    def reader(self) -> int:
        """The data-parallel rank. Ranks with the same one work on the same sequences."""
        return self.dims.reader_of(self.rank)

    @property
    def leads(self) -> bool:
        return self.dims.leads(self.rank)

    def local_indices(self, count: int) -> range:
        """Return this rank's part of `count` sequences. The first ranks take the remainder."""
        each, extra = divmod(count, self.dims.readers)
        start = self.reader * each + min(self.reader, extra)
        return range(start, start + each + (self.reader < extra))

    def sum(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def max(self, number: int) -> int:
        if self.size == 1:
            return number
        tensor = torch.tensor(number)
        dist.all_reduce(tensor, dist.ReduceOp.MAX, group=self.host_group)
        return int(tensor)

    def barrier(self) -> None:
        """Wait for all ranks on the host, where NCCL's timeout does not run."""
        self.max(0)

    def gather(self, value: T) -> list[T]:
        """Return every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.host_group)
        return values

    def gather_readers(self, value: T) -> list[T]:
        """Return one value for each data-parallel rank, so that no sequence counts twice."""
        return [each for rank, each in enumerate(self.gather(value)) if self.dims.leads(rank)]

    def on_main(self, work: Callable[[], T]) -> T:
        """Do `work` once. The other ranks wait, and get its result."""
        result: Any = work() if self.is_main else None
        return self.gather(result)[0]

    def stepping(self, step: int) -> AbstractContextManager[None]:
        return self.watchdog.stepping(step) if self.watchdog else nullcontext()

    def take_device(self) -> None:
        """Select this rank's GPU for the calling thread. A new one starts on GPU 0, and would take memory there."""
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)

    def for_thread(self) -> "DistContext":
        """Return the same ranks over a connection of their own, so that a background thread can talk too."""
        group = dist.new_group(backend="gloo", timeout=_PATIENCE) if self.size > 1 else None
        return replace(self, host_group=group)


@contextmanager
def joined(hardware: Hardware, dims: ParallelDims | None = None) -> Iterator[DistContext]:
    """Take this process's device, and join the other ranks if there are any."""
    place = cluster.place(hardware.nodes)
    device = torch.device(hardware.device_type)
    if device.type == "cuda":
        device = torch.device("cuda", place.gpu if place else 0)
        torch.cuda.set_device(device)
        torch.set_float32_matmul_precision("high" if hardware.precision == "tf32" else "highest")
    if device.type == "cpu":
        devices.keep_freed_memory()
    if hardware.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    if hardware.deterministic != torch.are_deterministic_algorithms_enabled():
        torch.use_deterministic_algorithms(hardware.deterministic)
    if place is None or place.size == 1:
        yield DistContext(device)
        return
    late = datetime.timedelta(seconds=hardware.timeout + 60)  # the watchdog comes first, and names the rank
    dist.init_process_group(
        "nccl" if device.type == "cuda" else "gloo",
        store=dist.PrefixStore(f"group {next(_uses_of_store)}", _store()),
        rank=place.rank,
        world_size=place.size,
        timeout=late if device.type == "cuda" else max(late, _PATIENCE),
        device_id=device if device.type == "cuda" else None,
    )
    try:
        host_group = dist.new_group(backend="gloo", timeout=max(late, _PATIENCE))
    except RuntimeError as error:
        raise UserError(
            f"The ranks cannot reach each other over gloo ({error}). On every node, set GLOO_SOCKET_IFNAME to the "
            "network interface that joins them, such as eth0."
        ) from error
    dims = dims or hardware.candidate_dims[0]
    store = dist.PrefixStore(f"watchdog {next(_uses_of_store)}", _store().clone())  # type: ignore[attr-defined]
    store_on_rank_0 = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    watchdog = Watchdog(store, place.rank, place.size, hardware.timeout, store_on_rank_0)
    with watchdog.running(), hardware.mesh.connected(device, dims) as meshes:
        world = DistContext(device, place.rank, dims, place.local_size, meshes, host_group, watchdog)
        yield world
        # Not after a failure: the others are then in some other collective, and this would wait for them.
        world.barrier()
    dist.destroy_process_group()


def broadcast(value: T) -> T:
    """Return rank 0's value, such as a time stamp, on every rank. It needs no process group."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        return value
    key = f"broadcast {next(_uses_of_store)}"
    if os.environ["RANK"] == "0":
        _store().set(key, json.dumps(value))
    return json.loads(_store().get(key))


def wait_for_main() -> None:
    """Return on every rank once rank 0 has called this too, or has gone."""
    with suppress(RuntimeError):
        broadcast(None)


def is_first_to_fail() -> bool:
    """Return True on only one of the ranks that ask, so that an error is shown once."""
    try:
        return _store.cache_info().currsize == 0 or _store().add("failures", 1) == 1
    except RuntimeError:  # the store has gone with rank 0, which has shown its own error
        return False


@functools.cache
def _store() -> dist.Store:
    store, _, _ = next(dist.rendezvous("env://", timeout=_PATIENCE))
    # torchrun keeps its store when it restarts the ranks.
    return dist.PrefixStore(f"mdlm {os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)


class Report(NamedTuple):
    heartbeat: int = 0
    step: int = 0  # the latest that the rank has begun
    state: str = "between steps"  # or, in a step, computing or communicating


class Watchdog:
    """Names the ranks that hold up the others, and ends the run if they do so for `timeout` seconds.

    Each rank posts reports to the store. It is late if they stop, or if the others are further along.
    """

    def __init__(
        self, store: dist.Store, rank: int, size: int, timeout: float, store_on_rank_0: bool
    ) -> None:
        self.store = store
        self.rank = rank
        self.timeout = timeout
        self.store_on_rank_0 = store_on_rank_0
        self.interval = min(_HEARTBEAT_SECONDS, timeout / 10)
        self.step = 0
        self.stepping_thread: int | None = None
        self.posted = [Report()] * size
        self.stopped = threading.Event()

    @contextmanager
    def running(self) -> Iterator["Watchdog"]:
        # Two threads, since a call to the store blocks if the rank that serves it is the late one.
        for work in (self._exchange, self._judge):
            threading.Thread(target=work, name="watchdog", daemon=True).start()
        try:
            yield self
        finally:
            self.stopped.set()

    @contextmanager
    def stepping(self, step: int) -> Iterator[None]:
        self.step = step
        self.stepping_thread = threading.get_ident()
        yield
        self.stepping_thread = None

    def _exchange(self) -> None:
        keys = [str(rank) for rank in range(len(self.posted))]
        heartbeat = 0
        with suppress(RuntimeError):  # the store has gone with its launcher
            for key in keys:
                self.store.compare_set(key, "", json.dumps(Report()))
            while not self.stopped.wait(self.interval):
                heartbeat += 1
                self.store.set(str(self.rank), json.dumps(Report(heartbeat, self.step, self._state())))
                self.posted = [Report(*json.loads(value)) for value in self.store.multi_get(keys)]
        self.stopped.set()

    def _state(self) -> str:
        if not (frame := sys._current_frames().get(self.stepping_thread or 0)):
            return Report().state
        # The backward pass has collectives too, and shows no frames of its own.
        is_waiting = re.search(r"torch.(distributed|autograd)", frame.f_code.co_filename)
        return "communicating" if is_waiting else "computing"

    def _judge(self) -> None:
        """Warn of late ranks, then abort. Time counts in this thread's intervals, so a suspended job blames nobody."""
        before = self.posted
        silent = [0.0] * len(before)
        behind = [0.0] * len(before)
        has_warned = False
        while not self.stopped.wait(self.interval):
            now = self.posted
            furthest = max(report.step for report in now)
            is_awaited = any(report.state == "communicating" for report in now)
            for rank, (old, new) in enumerate(zip(before, now, strict=True)):
                is_behind = new.step < furthest or (is_awaited and new.state == "computing")
                silent[rank] = silent[rank] + self.interval if new.heartbeat == old.heartbeat else 0.0
                behind[rank] = behind[rank] + self.interval if is_behind and new.step == old.step else 0.0
            before = now
            waits = list(map(max, silent, behind))
            if silent[self.rank] > 2 * self.interval:  # the store does not answer
                waits = [silent[self.rank] if self.store_on_rank_0 else 0.0] + [0.0] * (len(now) - 1)
            late = [
                rank for rank, wait in enumerate(waits) if wait >= min(_WARN_AFTER_SECONDS, self.timeout / 2)
            ]
            is_speaker = self.rank == min({*range(len(now))} - {*late}, default=0)
            if late and max(waits) >= self.timeout + (0 if is_speaker else 3 * self.interval):
                message = f"{self._describe(late, max(waits))} The run has been ended."
                worker.abort(UserError(message), is_speaker)
            if late and is_speaker and not has_warned:
                console.err.print(f"warning: {self._describe(late, max(waits))}", style="yellow")
            has_warned = bool(late)

    def _describe(self, late: list[int], seconds: float) -> str:
        names = ", ".join(f"rank {rank}" for rank in late)
        return (
            f"Waiting for {names}, late by {seconds:.0f} s at step {self.step}: stopped, hung or cut off. "
            f"hardware.timeout={self.timeout:g} is the most seconds to wait."
        )
