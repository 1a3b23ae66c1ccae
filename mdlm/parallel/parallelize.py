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
from mdlm.parallel import layers, tensor_parallel
from mdlm.parallel.mesh import Meshes
from mdlm.parallel.model import BeforePass, ParallelModel, SplitModel
from mdlm.parallel.plan import ExecutionPlan
from mdlm.parallel.shards import shard_specs_of
from mdlm.parallel.stage import PipelineStage
from mdlm.parallel.world import DistContext


def parallelize(
    model: Denoiser, world: DistContext, plan: ExecutionPlan, loss: Loss | None = None
) -> ParallelModel:
    """Return this rank's part, whose weights hold no values yet. `loss` replaces the cross-entropy in training."""
    plain, shard_specs = copy.deepcopy(model), shard_specs_of(model, world.dims)
    scorer = plan.scorer(model, world.device.type, loss)
    mine, meshes = list(model.layers), world.meshes
    if world.dims.splits_passes:
        stage = world.dims.stage_of(world.rank)
        scorer = PipelineStage(
            scorer, world, {name for name, holding in shard_specs.items() if stage in holding.stages}
        )
        mine = [mine[index] for index in scorer.mine]
    if plan.float8:
        plan.float8.convert(model, plan.dtype)
    if meshes and meshes.tensor:
        for layer in mine:
            tensor_parallel.split(layer, meshes.tensor, plan.dtype)
        if plan.async_tensor:
            tensor_parallel.overlap_with_products(meshes.tensor)
    sdpa = "math" if plan.unfused_attention else plan.sdpa
    layers.prepare(
        mine, plan.recompute, sdpa, plan.compiled, plan.graphed, has_dtensors=world.dims.tensor > 1
    )
    if meshes:
        before_pass = _shard(scorer, mine, meshes, plan.defer_reduction)
        scorer.to_empty(device=world.device)
    else:
        before_pass = _keep_whole(scorer, world.device, plan.graphed)
    kind = SplitModel if world.dims.splits_passes else ParallelModel
    return kind(scorer, plain, shard_specs, world, before_pass)


def _keep_whole(scorer: Scorer, device: torch.device, graphed: bool) -> BeforePass:
    # `to_empty` cannot swap the fake tensors of a dry run in, unless they are sharded.
    empty = {name: torch.empty_like(p, device=device) for name, p in scorer.named_parameters()}
    scorer.load_state_dict(empty, assign=True)
    if not graphed:
        return lambda last: None
    layers.release_gradients(scorer.model.layers)
    return lambda last: torch.compiler.cudagraph_mark_step_begin()


def _shard(scorer: Scorer, mine: list[nn.Module], meshes: Meshes, defer_reduction: bool) -> BeforePass:
    # Inputs stay as they are: the residual stream and the rotary angles are float32.
    policy = MixedPrecisionPolicy(scorer.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    units: list[Any] = [
        fully_shard(layer, mesh=meshes.layers, mp_policy=policy, reshard_after_forward=not defer_reduction)
        for layer in mine
    ]
    # The embedding and the head are gathered in float32, where the mask's row can sum its many gradients.
    root: Any = fully_shard(scorer, mesh=meshes.ends)
    for unit in (root, *units):  # sum, not average: the learner divides once, by the tokens
        unit.set_gradient_divide_factor(1.0)
        unit.set_force_sum_reduction_for_comms(True)
    for unit, following in itertools.pairwise([root, *units]):  # in the backward pass FSDP does so unasked
        unit.set_modules_to_forward_prefetch([following])

    def before_pass(last: bool) -> None:
        if defer_reduction:
            root.set_requires_gradient_sync(last)
            root.set_reshard_after_backward(last)
            root.set_is_last_backward(last)

    return before_pass
