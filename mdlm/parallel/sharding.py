"""Turns a plain model on the meta device into this rank's part of it.

The order is fixed: activation checkpointing, compile, FSDP2, then storage and initial weights. No step
wraps a module in another, so parameters keep their names on every layout.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from mdlm.loss import Scorer
from mdlm.models import Denoiser
from mdlm.parallel.world import World


def parallelise(scorer: Scorer, world: World, recompute: str | int, compiled: bool) -> None:
    layers = scorer.model.layers
    for index, layer in enumerate(layers):
        every_nth = isinstance(recompute, int) and index % recompute == 0
        forward = _FORWARDS["full" if every_nth else "none" if isinstance(recompute, int) else recompute]
        _train_with(layer, torch.compile(forward) if compiled else forward)
    if compiled:  # the layers share their compiled code, but each curriculum phase adds a shape or two
        torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 32)
    if world.mesh:
        mesh = world.mesh if world.replicas > 1 else world.mesh["shard"]
        # Inputs stay as they are: the residual stream and the rotary angles are float32.
        policy = MixedPrecisionPolicy(scorer.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        for layer in layers:
            fully_shard(layer, mesh=mesh, mp_policy=policy)
        # The embedding and the head are gathered in float32, where the mask's row can sum its many gradients.
        fully_shard(scorer, mesh=mesh)
    scorer.to_empty(device=world.device)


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
    if isinstance(scorer, FSDPModule):
        scorer.reshard()


def _plain(layer: nn.Module, *inputs: Any) -> Tensor:
    return type(layer).forward(layer, *inputs)


def _recomputed(layer: nn.Module, *inputs: Any) -> Tensor:
    return checkpoint(_plain, layer, *inputs, use_reentrant=False)


_aten = torch.ops.aten
_keep_products = functools.partial(
    create_selective_checkpoint_contexts,
    [
        _aten.mm.default,
        _aten._scaled_dot_product_flash_attention_for_cpu.default,
        _aten._scaled_dot_product_flash_attention.default,
        _aten._scaled_dot_product_efficient_attention.default,
        _aten._scaled_dot_product_cudnn_attention.default,
    ],
)


def _recomputed_by_operation(layer: nn.Module, *inputs: Any) -> Tensor:
    return checkpoint(_plain, layer, *inputs, use_reentrant=False, context_fn=_keep_products)


_FORWARDS: dict[str, Callable[..., Tensor]] = {
    "none": _plain,
    "full": _recomputed,
    "ops": _recomputed_by_operation,
}


def _train_with(layer: nn.Module, training_forward: Callable[..., Tensor]) -> None:
    """Validation and sampling stay eager: they bring many shapes, and too little work to repay compiling."""

    def forward(self: nn.Module, *inputs: Any) -> Tensor:
        return (training_forward if torch.is_grad_enabled() else _plain)(self, *inputs)

    layer.forward = MethodType(forward, layer)
