"""One rank of a run that is not there: fake tensors and a fake process group, to count memory."""

import math
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor, UntypedStorage
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from mdlm.batch import Batch
from mdlm.parallel.layout import Layout
from mdlm.parallel.mesh import Mesh
from mdlm.parallel.stage import Stage
from mdlm.parallel.world import World


class MemoryCount(TorchDispatchMode):
    """Follows every storage from the operation that makes it until it is freed.

    Torch's own trackers keep statistics by module, and so refuse a step of more than one pass.
    """

    def __init__(self) -> None:
        super().__init__()
        self.sizes: dict[int, int] = {}
        self.held = self.peak = 0
        self.largest: tuple[int, ...] = ()  # the shape of the storage with the most entries

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:  # it comes back here as operations on its local part
            return NotImplemented
        if function is torch.ops.aten._local_scalar_dense.default and args[0].dtype == torch.int32:
            return 1  # pipeline stages vote on whether their shapes are known, and the absent ones agree
        result = function(*args, **(kwargs or {}))
        peak = self.peak
        for tensor in tree_leaves(result):
            if isinstance(tensor, FakeTensor) and tensor.fake_device.type != "meta":
                if id(tensor.untyped_storage()) not in self.sizes:
                    self.largest = max(self.largest, tuple(tensor.shape), key=math.prod)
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


@contextmanager
def simulated(layout: Layout, rank: int = 0) -> Iterator[Simulation]:
    """Inside, give a learner batches of real tensors."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    cpu, memory, mode = torch.device("cpu"), MemoryCount(), FakeTensorMode(allow_non_fake_inputs=True)
    real_resize, real_cut = UntypedStorage.resize_, Stage.cut

    def resize(storage: UntypedStorage, size: int) -> None:  # how FSDP frees and refills gathered weights
        real_resize(storage, size)
        memory.note(storage)

    def cut(stage: Stage, batch: Batch) -> tuple[Batch, Tensor]:  # it reads values, on the host
        with _disable_current_modes():
            return real_cut(stage, batch)

    with ExitStack() as stack:
        meshes = None
        if layout.ranks > 1:
            dist.init_process_group("fake", rank=rank, world_size=layout.ranks, store=FakeStore())
            stack.callback(dist.destroy_process_group)
            meshes = stack.enter_context(Mesh().connected(cpu, layout))
        with (
            mock.patch.object(UntypedStorage, "resize_", resize),
            mock.patch.object(Stage, "cut", cut),
            mode,
            memory,
        ):
            yield Simulation(World(cpu, rank, layout, meshes=meshes), memory)
