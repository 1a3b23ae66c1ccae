"""Simulates one rank of a run with fake tensors and a fake process group, to count its memory."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import UntypedStorage
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._sharding_prop import ShardingPropagator
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from mdlm.parallel.mesh import Mesh, ParallelDims
from mdlm.parallel.stage import PipelineStage
from mdlm.parallel.world import DistContext

# These read real values, or try an operation out on whole fake tensors that no device would hold.
_ON_THE_HOST = (
    (PipelineStage, "cut"),
    (DeviceMesh, "__init__"),
    (ShardingPropagator, "propagate_op_sharding_non_cached"),
    (ShardingPropagator, "_propagate_tensor_meta_non_cached"),
)


class MemoryCount(TorchDispatchMode):
    """Follows every storage from the operation that makes it until it is freed.

    Torch's own trackers keep statistics by module, and so refuse a step of more than one micro-batch.
    """

    def __init__(self) -> None:
        super().__init__()
        self.sizes: dict[int, int] = {}
        self.held = self.peak = 0
        self.largest = 0  # entries of one tensor

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:  # it comes back here as operations on its local part
            return NotImplemented
        if function is torch.ops.aten._local_scalar_dense.default and args[0].dtype == torch.int32:
            return 1  # pipeline stages vote on whether their shapes are known, and the absent ones agree
        result = function(*args, **(kwargs or {}))
        peak = self.peak
        for tensor in tree_leaves(result):
            if isinstance(tensor, FakeTensor) and tensor.fake_device.type != "meta":
                self.largest = max(self.largest, tensor.untyped_storage().nbytes() // tensor.element_size())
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
    world: DistContext
    memory: MemoryCount


@contextmanager
def simulated(dims: ParallelDims, rank: int = 0) -> Iterator[Simulation]:
    """Make every new tensor a fake one. Batches must be made before, since they need real values."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    cpu = torch.device("cpu")
    memory = MemoryCount()
    real_resize = UntypedStorage.resize_

    def resize(storage: UntypedStorage, size: int) -> None:  # how FSDP frees and refills gathered weights
        real_resize(storage, size)
        memory.note(storage)

    with ExitStack() as stack:
        meshes = None
        if dims.ranks > 1:
            dist.init_process_group("fake", rank=rank, world_size=dims.ranks, store=FakeStore())
            stack.callback(dist.destroy_process_group)
            meshes = stack.enter_context(Mesh().connected(cpu, dims))
        stack.enter_context(mock.patch.object(UntypedStorage, "resize_", resize))
        for owner, name in _ON_THE_HOST:
            stack.enter_context(mock.patch.object(owner, name, _unsimulated(getattr(owner, name))))
        with FakeTensorMode(allow_non_fake_inputs=True), memory:
            yield Simulation(DistContext(cpu, rank, dims, meshes=meshes), memory)


def _unsimulated(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        with _disable_current_modes():
            return function(*args, **kwargs)

    return call
