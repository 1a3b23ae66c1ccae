"""Turns a plain model on the meta device into this rank's part of it.

The order is fixed: activation checkpointing, compile, FSDP2, then storage and initial weights. No step
wraps a module in another, so parameters keep their names on every layout.
"""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from mdlm.loss import Scorer
from mdlm.models import Denoiser
from mdlm.parallel import layers
from mdlm.parallel.execution import Execution
from mdlm.parallel.world import World

# To call before each forward pass of a step, with whether it is the step's last.
BeforePass = Callable[[bool], None]


def parallelise(scorer: Scorer, world: World, how: Execution) -> BeforePass:
    sdpa = "math" if how.unfused_attention else how.sdpa
    layers.prepare(scorer.model.layers, how.recompute, sdpa, how.compiled, how.graphed)
    if world.mesh:
        return _shard(scorer, world, how.defer_reduction)
    # `to_empty` cannot swap the fake tensors of a dry run in, unless they are sharded.
    empty = {name: torch.empty_like(p, device=world.device) for name, p in scorer.named_parameters()}
    scorer.load_state_dict(empty, assign=True)
    if not how.graphed:
        return lambda last: None
    layers.release_gradients(scorer.model.layers)
    return lambda last: torch.compiler.cudagraph_mark_step_begin()


def _shard(scorer: Scorer, world: World, defer_reduction: bool) -> BeforePass:
    assert world.mesh
    mesh = world.mesh if world.replicas > 1 else world.mesh["shard"]
    # Inputs stay as they are: the residual stream and the rotary angles are float32.
    policy = MixedPrecisionPolicy(scorer.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    units: list[Any] = [
        fully_shard(layer, mesh=mesh, mp_policy=policy, reshard_after_forward=not defer_reduction)
        for layer in scorer.model.layers
    ]
    # The embedding and the head are gathered in float32, where the mask's row can sum its many gradients.
    root: Any = fully_shard(scorer, mesh=mesh)
    scorer.to_empty(device=world.device)
    for unit, following in itertools.pairwise([root, *units]):  # in the backward pass FSDP does so unasked
        unit.set_modules_to_forward_prefetch([following])

    def before_pass(last: bool) -> None:
        if defer_reduction:
            root.set_requires_gradient_sync(last)
            root.set_reshard_after_backward(last)
            root.set_is_last_backward(last)

    return before_pass


def initialise(model: Denoiser, seed: int, world: World) -> None:
    with torch.no_grad():
        for name, spec in model.specs().items():
            rows = held_rows(spec.shape[0], world.rank, world.size // world.replicas)
            local(model.get_parameter(name)).copy_(spec.initial(seed, name, rows))


def held_rows(rows: int, rank: int, shards: int) -> range:
    """The rows of a parameter that FSDP gives to a rank. The last ranks may get fewer, or none."""
    each = -(-rows // shards)
    return range(rows)[rank % shards * each :][:each]


def local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def whole(tensor: Tensor) -> Tensor:
    """Every rank must call this together."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


@contextmanager
def inference(scorer: Scorer) -> Iterator[None]:
    """Inside, all ranks may call the scorer, or the model itself, the same number of times."""
    if isinstance(scorer, FSDPModule):
        scorer.unshard()  # the embedding and the head; each layer gathers its own weights as it runs
    scorer.eval()
    with torch.no_grad():
        yield
    scorer.train()
    for unit in scorer.modules():
        if isinstance(unit, FSDPModule):
            unit.unshard()  # ends any prefetch of a layer that did not run, whose weights would go stale
            unit.reshard()
