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
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from mdlm.loss import Scorer
from mdlm.models import Denoiser
from mdlm.parallel.execution import Execution
from mdlm.parallel.world import World


def parallelise(scorer: Scorer, world: World, how: Execution) -> None:
    layers = scorer.model.layers
    plain = _forward_with_unfused_attention if how.unfused_attention else _forward
    if how.unfused_attention:
        torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)  # despite its name, for the CPU too

    def recomputed(layer: nn.Module, *inputs: Any) -> Tensor:
        if how.recompute == "ops":
            return checkpoint(plain, layer, *inputs, use_reentrant=False, context_fn=_keep_products)
        return checkpoint(plain, layer, *inputs, use_reentrant=False)

    # Inductor's patterns would fuse the attention again.
    options: Any = {"pattern_matcher": False} if how.unfused_attention else None
    every = how.recompute if isinstance(how.recompute, int) else 1
    for index, layer in enumerate(layers):
        training = recomputed if how.recompute != "none" and index % every == 0 else plain
        if how.compiled:  # static, so that a shape's kernels do not depend on the shapes that came before it
            training = torch.compile(training, dynamic=False, options=options)
        _replace_forward(layer, training, plain)
    if how.compiled:  # the layers share their compiled code, but each curriculum phase adds a shape or two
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
    else:  # `to_empty` cannot swap the fake tensors of a dry run in, unless they are sharded
        empty = {name: torch.empty_like(p, device=world.device) for name, p in scorer.named_parameters()}
        scorer.load_state_dict(empty, assign=True)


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


def _forward(layer: nn.Module, *inputs: Any) -> Tensor:
    return type(layer).forward(layer, *inputs)


def _forward_with_unfused_attention(layer: nn.Module, *inputs: Any) -> Tensor:
    with sdpa_kernel(SDPBackend.MATH):
        return type(layer).forward(layer, *inputs)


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


def _replace_forward(
    layer: nn.Module, training: Callable[..., Tensor], inference: Callable[..., Tensor]
) -> None:
    """Validation and sampling stay eager: they bring many shapes, and too little work to repay compiling."""

    def forward(self: nn.Module, *inputs: Any) -> Tensor:
        return (training if torch.is_grad_enabled() else inference)(self, *inputs)

    layer.forward = MethodType(forward, layer)
