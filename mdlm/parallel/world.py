"""The processes of a run, and the few things that they say to each other. One process is a world of one."""

import datetime
import functools
import itertools
import json
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from mdlm.errors import UserError
from mdlm.parallel import cluster, devices
from mdlm.parallel.dims import ParallelDims
from mdlm.parallel.hardware import Hardware
from mdlm.parallel.mesh import Meshes
from mdlm.parallel.watchdog import Watchdog

T = TypeVar("T")

# Long, since a rank may wait for another that is tokenising a corpus. A dead or frozen rank is noticed sooner.
_PATIENCE = datetime.timedelta(hours=2)
_uses_of_store = itertools.count()
_ONE = ParallelDims()


@dataclass(frozen=True)
class DistContext:
    device: torch.device
    rank: int = 0
    dims: ParallelDims = _ONE
    local_size: int = 1  # ranks on this node
    meshes: Meshes | None = None
    host_group: dist.ProcessGroup | None = None  # for values on the host: it never waits for a GPU
    watchdog: Watchdog | None = None

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def size(self) -> int:
        return self.dims.ranks

    @property
    def reader(self) -> int:
        """Ranks with the same number work on the same rows."""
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
        held = torch.tensor(number)
        dist.all_reduce(held, dist.ReduceOp.MAX, group=self.host_group)
        return int(held)

    def barrier(self) -> None:
        """Wait for all ranks on the host, where NCCL's timeout does not run."""
        self.max(0)

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.host_group)
        return values

    def gather_readers(self, value: T) -> list[T]:
        """The same for what was found on a rank's rows, with no rows twice."""
        return [each for rank, each in enumerate(self.gather(value)) if self.dims.leads(rank)]

    def on_main(self, work: Callable[[], T]) -> T:
        """Do `work` once. The other ranks wait, and get its result."""
        result: Any = work() if self.is_main else None
        return self.gather(result)[0]

    def stepping(self, step: int) -> AbstractContextManager[None]:
        return self.watchdog.stepping(step) if self.watchdog else nullcontext()

    def take_device(self) -> None:
        """For the calling thread. A new one starts on GPU 0, and would take memory there."""
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)

    def for_thread(self) -> "DistContext":
        """The same ranks over a connection of their own, so that a background thread can talk too."""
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
    """Rank 0's value, such as a time stamp, on every rank. It needs no process group."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        return value
    key = f"agreed {next(_uses_of_store)}"
    if os.environ["RANK"] == "0":
        _store().set(key, json.dumps(value))
    return json.loads(_store().get(key))


def wait_for_main() -> None:
    """Return on every rank once rank 0 has called this too, or has gone."""
    with suppress(RuntimeError):
        broadcast(None)


def is_first_to_fail() -> bool:
    """True on one of the ranks that ask, so that an error is shown once."""
    try:
        return _store.cache_info().currsize == 0 or _store().add("failures", 1) == 1
    except RuntimeError:  # the store has gone with rank 0, which has shown its own error
        return False


@functools.cache
def _store() -> dist.Store:
    store, _, _ = next(dist.rendezvous("env://", timeout=_PATIENCE))
    # torchrun keeps its store when it restarts the ranks.
    return dist.PrefixStore(f"mdlm {os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
