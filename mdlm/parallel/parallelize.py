"""Turns a plain model on the meta device into this rank's part of it.

The order is fixed: pipeline stage, float8, tensor parallelism, activation checkpointing, compile, FSDP2, storage.
No step wraps a module in another, so parameters keep their names on every layout.
"""

import copy
import itertools
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from mdlm.loss import Loss, Scorer
from mdlm.models import Denoiser
from mdlm.parallel import layers
from mdlm.parallel.mesh import Meshes
from mdlm.parallel.model import BeforeMicroBatch, ParallelModel, SplitModel
from mdlm.parallel.plan import ExecutionPlan
from mdlm.parallel.shards import shard_specs_of
from mdlm.parallel.stage import PipelineStage
from mdlm.parallel.world import DistContext


def parallelize(
    model: Denoiser, world: DistContext, plan: ExecutionPlan, loss: Loss | None = None
) -> ParallelModel:
    """Return this rank's part, whose weights hold no values yet. `loss` replaces the cross-entropy in training.

    Whatever adds, replaces or freezes parameters comes before this call. All of them may be frozen.
    """
    dims = world.dims
    meshes = world.meshes
    plain = copy.deepcopy(model)
    shard_specs = shard_specs_of(model, dims)
    scorer = plan.scorer(model, world.device.type, loss)
    own_layers = list(model.layers)
    if dims.is_model_parallel:
        kept = {name for name, spec in shard_specs.items() if dims.stage_of(world.rank) in spec.stages}
        scorer = PipelineStage(scorer, world, kept)
        own_layers = [own_layers[index] for index in scorer.indices]
    if plan.float8:
        plan.float8.convert(model, plan.dtype)
    if meshes and meshes.tensor:
        for layer in own_layers:
            layers.split(layer, meshes.tensor, plan.dtype)
        if plan.async_tensor:
            layers.enable_async_tensor(meshes.tensor)
    sdpa = "math" if plan.unfused_attention else plan.sdpa
    layers.prepare(own_layers, plan.recompute, sdpa, plan.compiled, plan.graphed, dims.tensor > 1)
    if meshes:
        before_micro_batch = _shard(scorer, own_layers, meshes, plan.defer_reduction)
        scorer.to_empty(device=world.device)
    else:
        before_micro_batch = _keep_whole(scorer, world.device, plan.graphed)
    kind = SplitModel if dims.is_model_parallel else ParallelModel
    return kind(scorer, plain, shard_specs, world, before_micro_batch)


def _keep_whole(scorer: Scorer, device: torch.device, graphed: bool) -> BeforeMicroBatch:
    # `to_empty` cannot swap the fake tensors of a dry run in, unless they are sharded.
    empty = {name: torch.empty_like(p, device=device) for name, p in scorer.named_parameters()}
    scorer.load_state_dict(empty, assign=True)
    if not graphed:
        return lambda is_last: None
    layers.copy_gradients(scorer.model.layers)
    return lambda is_last: torch.compiler.cudagraph_mark_step_begin()


def _shard(
    scorer: Scorer, own_layers: list[nn.Module], meshes: Meshes, defer_reduction: bool
) -> BeforeMicroBatch:
    # Inputs stay as they are: the residual stream and the rotary angles are float32.
    policy = MixedPrecisionPolicy(scorer.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    units: list[Any] = [
        fully_shard(layer, mesh=meshes.layers, mp_policy=policy, reshard_after_forward=not defer_reduction)
        for layer in own_layers
    ]
    # The embedding and the head are gathered in float32, where the mask's row can sum its many gradients.
    root: Any = fully_shard(scorer, mesh=meshes.ends)
    for unit in (root, *units):  # sum, not average: the trainer divides once, by the tokens
        unit.set_gradient_divide_factor(1.0)
        unit.set_force_sum_reduction_for_comms(True)
    for unit, following in itertools.pairwise([root, *units]):  # in the backward pass FSDP does so unasked
        unit.set_modules_to_forward_prefetch([following])

    def before_micro_batch(is_last: bool) -> None:
        if defer_reduction:
            root.set_requires_gradient_sync(is_last)
            root.set_reshard_after_backward(is_last)
            root.set_is_last_backward(is_last)

    return before_micro_batch
