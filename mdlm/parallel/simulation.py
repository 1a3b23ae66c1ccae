"""Rank 0 of a run that is not there: fake tensors and a fake process group, to count memory."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed.fsdp import FSDPModule

from mdlm.parallel.world import World, device_mesh


@contextmanager
def simulated(mesh_shape: tuple[int, int]) -> Iterator[tuple[World, Callable[[Tensor], Tensor]]]:
    """Gives the world, and a function that turns a real tensor into a fake one."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    size, cpu = mesh_shape[0] * mesh_shape[1], torch.device("cpu")
    if size > 1:
        dist.init_process_group("fake", rank=0, world_size=size, store=FakeStore())
    try:
        world = World(cpu, 0, size, mesh=device_mesh(cpu, mesh_shape) if size > 1 else None)
        with FakeTensorMode(allow_non_fake_inputs=True) as mode:
            yield world, mode.from_tensor
    finally:
        if size > 1:
            dist.destroy_process_group()


def peak_bytes(step: Callable[[], Any], module: nn.Module, optimizer: torch.optim.Optimizer) -> int:
    """The most that tensors hold at once during a step, once the optimiser has its state."""
    from torch.distributed._tools.fsdp2_mem_tracker import FSDPMemTracker
    from torch.distributed._tools.mem_tracker import MemTracker

    step()
    tracker: Any = FSDPMemTracker(module, optimizer) if isinstance(module, FSDPModule) else MemTracker()
    if not isinstance(module, FSDPModule):
        tracker.track_external(module, optimizer)
    # The tracker's statistics by module allow only one forward pass; its total goes on.
    module.register_forward_pre_hook(lambda *_: tracker.reset_mod_stats(), prepend=True)
    with tracker:
        step()
    return max(snapshot["Total"] for snapshot in tracker.get_tracker_snapshot("peak").values())
