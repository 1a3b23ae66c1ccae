"""One rank's part of a forward pass that several share: its pipeline stage's layers, on its span of each sequence.

Context parallelism gathers each layer's keys and values, and keeps the queries where they are (Llama 3, arXiv
2407.21783). Between stages only the residual stream travels, since every stage makes the same batches itself.
"""

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Shard
from torch.nn import functional as F

from mdlm.batch import Batch, padding_for
from mdlm.errors import UserError
from mdlm.loss.scorer import Scorer, autocast
from mdlm.models import Denoiser, Transformer
from mdlm.models.attention import predecessors
from mdlm.models.denoiser import positions_of
from mdlm.parallel import layers
from mdlm.parallel.mesh import ParallelDims
from mdlm.parallel.plan import pipeline_rounds
from mdlm.parallel.world import DistContext


def allowed(candidates: list[ParallelDims], model: Denoiser, lengths: list[int]) -> list[ParallelDims]:
    """Return the layouts that suit the model and these sequence lengths. The first one must."""
    if obstacle := _obstacle(candidates[0], model, lengths):
        raise UserError(obstacle)
    return [dims for dims in candidates if not _obstacle(dims, model, lengths)]


def _obstacle(dims: ParallelDims, model: Denoiser, lengths: list[int]) -> str | None:
    if not dims.is_model_parallel:
        return None
    if isinstance(model, Transformer) and model.convolution_reach:
        return (
            "hardware.mesh.tensor, context and pipeline cannot cut a model with the convolutions of "
            f"model.convolution_reach={model.convolution_reach}. Leave them at 1, or choose another model."
        )
    if not isinstance(model, Transformer) or not _can_be_cut(model, dims):
        return (
            "hardware.mesh.tensor, context and pipeline cut mdlm's Transformer apart, and cannot cut a "
            f"{type(model).__name__}, whose layers or forward differ. Leave them at 1, or choose another model."
        )
    if dims.pipeline > len(model.layers):
        return (
            f"hardware.mesh.pipeline={dims.pipeline} is more than model.layers={len(model.layers)}. "
            "Every stage needs a layer, so lower it."
        )
    first = [model.embedding, *model.layers[: len(dims.layers_of(0, len(model.layers)))]]
    if dims.pipeline > 1 and not any(p.requires_grad for module in first for p in module.parameters()):
        return (
            f"With hardware.mesh.pipeline={dims.pipeline}, the first stage has only frozen weights. Lower it."
        )
    if (most := math.gcd(model.kv_heads, model.ff_dim)) % dims.tensor:
        return (
            f"hardware.mesh.tensor={dims.tensor} must divide the model's {model.heads} query heads, {model.kv_heads} "
            f"key/value heads and model.ff_dim={model.ff_dim}. Use a divisor of {most}, or hardware.mesh.context."
        )
    if uneven := [length for length in lengths if length % dims.spans]:
        fix = f"Make trainer.seq_len, and the curriculum's lengths, a multiple of {dims.spans}."
        return (
            f"hardware.mesh.context={dims.context} × hardware.mesh.tensor={dims.tensor} cuts a sequence into "
            f"{dims.spans} equal spans, and sequences have {uneven[0]:,} tokens. "
            + ("For these images, use shard or pipeline." if model.vocabulary.image else fix)
        )
    return None


def _can_be_cut(model: Transformer, dims: ParallelDims) -> bool:
    """Return whether a subclass keeps the forward pass that a stage follows. It may change `embed` and `head`."""
    for name in ("forward", "blocks", "finish"):
        if getattr(type(model), name) is not getattr(Transformer, name):
            return False
    if list(model.parameters(recurse=False)):
        return False
    return dims.spans == 1 or all(map(layers.is_splittable, model.layers))


@dataclass(frozen=True)
class GatheredKeys:
    """Takes the place of a layer's cache, and gives attention the keys and values of the whole sequence."""

    mesh: DeviceMesh

    def update(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        mine = DTensor.from_local(torch.stack([keys, values]), self.mesh, [Shard(3)], run_check=False)
        keys, values = mine.full_tensor(grad_placements=[Partial()])
        return keys, values


class PipelineStage(Scorer):
    """Each token is scored on the rank that holds it, so no logits ever travel."""

    model: Transformer

    def __init__(self, whole: Scorer, world: DistContext, kept: set[str]) -> None:
        """Take `whole` apart, and keep only the parameters with these names."""
        super().__init__(whole.model, whole.cross_entropy, whole.dtype, whole.make_mask, whole.training_loss)
        assert world.meshes
        model = self.model
        stage = world.dims.stage_of(world.rank)
        self.dims = world.dims
        self.rank = world.rank
        self.dim = model.head().shape[1]
        self.is_first = stage == 0
        self.is_last = stage == self.dims.pipeline - 1
        self.indices = self.dims.layers_of(stage, len(model.layers))
        context = world.meshes.context
        self.caches = [GatheredKeys(context)] * len(model.layers) if context else None
        for index in set(range(len(model.layers))) - set(self.indices):
            model.layers[index] = nn.Identity()  # the other layers keep their names
        for name, module in list(model.named_children()):
            if {full for full, _ in module.named_parameters(name)} - kept:
                setattr(model, name, None)

    def cut(self, batch: Batch) -> tuple[Batch, Tensor]:
        """Return a CPU batch with only the tokens that this rank scores, and their indices in `batch.scored`."""
        batch_size, length = batch.tokens.shape
        span = _span(length, self.rank, self.dims.spans)
        width = span.stop - span.start
        row = batch.scored // length
        column = batch.scored % length
        if self.model.shift:  # a token is scored where its predecessor lies
            positions = positions_of(batch.tokens, batch.positions).expand(batch_size, length)
            column = predecessors(positions, batch.visibility)[row, column]
        is_mine = (span.start <= column) & (column < span.stop) & (batch.weights != 0)
        places = is_mine.nonzero()[:, 0]
        padding = (0, padding_for(len(places), batch_size * width))
        scored, targets, weights = (
            F.pad(values[places], padding)
            for values in (row * width + column - span.start, batch.targets, batch.weights)
        )
        return replace(batch, scored=scored, targets=targets, weights=weights), places

    def stream_shape(self, batch: Batch) -> tuple[int, int, int]:
        return len(batch.tokens), batch.tokens.shape[1] // self.dims.spans, self.dim

    def forward(self, batch: Batch, x: Tensor | None = None) -> Any:
        """Run a `cut` batch from the residual stream `x`. Return the stream, or on the last stage the losses."""
        positions = positions_of(batch.tokens, batch.positions)
        # Inside attention, the tensor ranks' spans are joined again.
        queries = _span(batch.tokens.shape[1], self.rank // self.dims.tensor, self.dims.context)
        mask = self.make_mask(batch.visibility, queries) if batch.visibility else None
        with autocast(batch.tokens.device, self.dtype):
            if x is None:
                x = self._embed_span(batch.tokens, positions)
            x = self.model.blocks(x, positions[:, queries], mask, self.caches, self.indices)
            if not self.is_last:
                return x
            hidden = self.model.finish(x.flatten(0, 1).index_select(0, batch.scored))
        return self.loss(hidden, batch)

    def _embed_span(self, tokens: Tensor, positions: Tensor) -> Tensor:
        span = _span(tokens.shape[1], self.rank, self.dims.spans)
        if type(self.model).embed is Transformer.embed:
            return self.model.embed(tokens[:, span], positions[:, span])
        return self.model.embed(tokens, positions)[:, span].contiguous()  # it may read the whole sequence


def _span(length: int, index: int, count: int) -> slice:
    size = length // count
    return slice(index % count * size, (index % count + 1) * size)


class Pipeline(nn.Module):
    """Runs a step's micro-batches through the stages. Torch's 1F1B schedule calls it once for each, in order."""

    def __init__(
        self,
        stage: PipelineStage,
        mesh: DeviceMesh,
        device: torch.device,
        before_backward: Callable[[bool], None],
    ) -> None:
        super().__init__()
        self.stage = stage
        self.device = device
        self.before_backward = before_backward
        self.group = mesh.get_group()
        self.index = mesh.get_local_rank()
        self.stages = mesh.size()
        self.waiting: deque[Batch] = deque()
        self.losses: list[Tensor] = []
        self.shape: tuple[int, ...] = ()  # of a round's streams: (micro-batches, batch, span, dim)
        self.schedule: pipelining.Schedule1F1B | None = None

    def backward(self, batches: Sequence[Batch]) -> list[Tensor]:
        """Return each micro-batch's per-token losses on the last stage, and nothing on the others."""
        rounds = pipeline_rounds(len(batches), self.stages)
        shape = (len(batches) // rounds, *max(map(self.stage.stream_shape, batches)))
        if self.schedule is None or shape != self.shape:
            self.schedule = None  # frees its buffers first
            self.schedule = self._schedule(shape)
            self.shape = shape
        self.waiting = deque(batches)
        self.losses = []
        placeholder = torch.zeros(
            shape[0], device=self.device
        )  # the schedule wants inputs and targets to split
        inputs = [placeholder] if self.stage.is_first else []
        for _ in range(rounds):
            self.schedule.step(*inputs, target=placeholder, return_outputs=False)
        return self.losses

    def forward(self, received: Tensor) -> Tensor:
        batch = self.waiting.popleft().to(self.device)
        is_last_batch = not self.waiting
        result = self.stage(batch, None if self.stage.is_first else received[: len(batch.tokens)])
        if self.stage.is_last:
            self.losses.append(result[1])
            result = result[0][None]
        else:  # the schedule sends one shape, and micro-batches may differ by a sequence
            result = F.pad(result, (0, 0, 0, 0, 0, self.shape[1] - len(batch.tokens)))
        result.register_hook(lambda _: self.before_backward(is_last_batch))
        return result

    def token_losses(self, batch: Batch) -> list[Tensor]:
        """Run one micro-batch without gradients, and return what `backward` would."""
        received = None
        if not self.stage.is_first:
            received = torch.empty(self.stage.stream_shape(batch), device=self.device)
            dist.recv(received, group=self.group, group_src=self.index - 1)
        result = self.stage(batch.to(self.device), received)
        if self.stage.is_last:
            return [result[1]]
        dist.send(result.contiguous(), group=self.group, group_dst=self.index + 1)
        return []

    def sum_tied(self, gradient: Tensor) -> None:
        """Add up the gradients of a tied embedding, of which the first and the last stage each have a copy."""
        theirs = torch.empty_like(gradient)
        peer = self.stages - 1 - self.index
        send = dist.P2POp(dist.isend, gradient, group=self.group, group_peer=peer)
        receive = dist.P2POp(dist.irecv, theirs, group=self.group, group_peer=peer)
        for work in dist.batch_isend_irecv([send, receive]):
            work.wait()
        gradient += theirs

    def _schedule(self, shape: tuple[int, ...]) -> pipelining.Schedule1F1B:
        # With examples of what comes and goes, the schedule runs no extra forward pass to find out.
        stream = torch.empty(shape[1:], device="meta")
        one = torch.empty(1, device="meta")
        takes = one if self.stage.is_first else stream.clone().requires_grad_()
        gives = (one if self.stage.is_last else stream).clone().requires_grad_()
        stage = pipelining.PipelineStage(
            self, self.index, self.stages, self.device, takes, gives, group=self.group
        )
        return pipelining.Schedule1F1B(stage, shape[0], loss_fn=lambda loss, _: loss.sum(), scale_grads=False)
