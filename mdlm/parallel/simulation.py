"""Rank 0 of a run that is not there: fake tensors and a fake process group, to count memory."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor, UntypedStorage
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from mdlm.parallel.world import World, device_mesh


class MemoryCount(TorchDispatchMode):
    """Follows every storage from the operation that makes it until it is freed.

    Torch's own trackers keep statistics by module, and so refuse a step of more than one pass.
    """

    def __init__(self) -> None:
        super().__init__()
        self.sizes: dict[int, int] = {}
        self.held = self.peak = 0

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:  # it comes back here as operations on its local part
            return NotImplemented
        result = function(*args, **(kwargs or {}))
        peak = self.peak
        for tensor in tree_leaves(result):
            if isinstance(tensor, FakeTensor) and tensor.fake_device.type != "meta":
                self.note(tensor.untyped_storage())
        if function is torch.ops.aten.add.Tensor and not torch.is_grad_enabled():
            self.peak = peak  # autograd adds two real gradients in place, and two fake ones into a third
        return result

    def note(self, storage: UntypedStorage) -> None:
        if id(storage) not in self.sizes:
            weakref.finalize(storage, self._free, id(storage))
        self.held += storage.nbytes() - self.sizes.get(id(storage), 0)
        self.sizes[id(storage)] = storage.nbytes()
        self.peak = max(self.peak, self.held)

    def _free(self, key: int) -> None:
        self.held -= self.sizes.pop(key)


@dataclass(frozen=True)
class Simulation:
    world: World
    memory: MemoryCount
    mode: FakeTensorMode

    def fake(self, tensor: Tensor) -> Tensor:
        return self.mode.from_tensor(tensor)


@contextmanager
def simulated(mesh_shape: tuple[int, int]) -> Iterator[Simulation]:
    from torch.testing._internal.distributed.fake_pg import FakeStore

    size, cpu, memory = mesh_shape[0] * mesh_shape[1], torch.device("cpu"), MemoryCount()
    real_resize = UntypedStorage.resize_

    def resize(storage: UntypedStorage, size: int) -> None:  # how FSDP frees and refills gathered weights
        real_resize(storage, size)
        memory.note(storage)

    if size > 1:
        dist.init_process_group("fake", rank=0, world_size=size, store=FakeStore())
    try:
        world = World(cpu, 0, size, mesh=device_mesh(cpu, mesh_shape) if size > 1 else None)
        mode = FakeTensorMode(allow_non_fake_inputs=True)
        with mock.patch.object(UntypedStorage, "resize_", resize), mode, memory:
            yield Simulation(world, memory, mode)
    finally:
        if size > 1:
            dist.destroy_process_group()
