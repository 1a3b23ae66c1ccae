"""This rank's part of the model, behind one interface on every layout. All ranks call each method alike."""

import copy
import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from mdlm.batch import Batch
from mdlm.loss import Scorer
from mdlm.models import Denoiser
from mdlm.parallel.shards import LocalShard, ShardSpec, index, local
from mdlm.parallel.stage import Pipeline, PipelineStage
from mdlm.parallel.world import DistContext

BeforeMicroBatch = Callable[[bool], None]  # takes whether it is the step's last

_GATHERED_AT_ONCE = 2**28  # weights; a larger model is sampled from a layer at a time


class ParallelModel:
    """Data parallelism: each rank runs whole forward passes, on sequences of its own."""

    def __init__(
        self,
        scorer: Scorer,
        plain: Denoiser,
        shard_specs: dict[str, ShardSpec],
        world: DistContext,
        before_micro_batch: BeforeMicroBatch,
    ) -> None:
        """`plain` is the same model on the meta device, whole and untouched."""
        self.scorer = scorer
        self.model = scorer.model
        self.plain = plain
        self.shard_specs = shard_specs
        self.world = world
        self.before_micro_batch = before_micro_batch
        self.weights: dict[str, Tensor] = dict(self.model.named_parameters())
        self.counted = {name for name in self.weights if shard_specs[name].counts(world.rank)}

    def backward(self, batches: Sequence[Batch]) -> list[Tensor]:
        """Add the gradient of all ranks' summed loss to `.grad`. Return each micro-batch's per-token losses."""
        token_losses = []
        for number, batch in enumerate(batches, 1):
            self.before_micro_batch(number == len(batches))
            loss, losses = self.scorer(batch.to(self.world.device))
            loss.backward()
            token_losses.append(losses)
        return token_losses

    def token_losses(self, batch: Batch) -> Tensor:
        """Return the weighted per-token losses of a CPU batch. Call it inside `inference`."""
        return self.scorer.token_losses(batch)

    @contextmanager
    def network(self) -> Iterator[Denoiser]:
        """Yield a model that all ranks may call on the same input, of any length. Use it inside `inference`."""
        yield self.model

    def unsharded(self) -> Denoiser:
        """Return a model that each rank may call as often as it likes. Use it inside `inference`, and drop it after."""
        if self.world.size == 1:
            return self.model
        whole = copy.deepcopy(self.plain).eval()
        whole.round_matrices(self.scorer.dtype)
        shards: Any = {name: self.weights[name].detach().to(p.dtype) for name, p in whole.named_parameters()}
        whole.load_state_dict({name: shard.full_tensor() for name, shard in shards.items()}, assign=True)
        return whole

    @contextmanager
    def inference(self) -> Iterator[None]:
        if isinstance(self.scorer, FSDPModule):
            self.scorer.unshard()  # the embedding and the head; each layer gathers its own weights as it runs
        self.scorer.eval()
        with torch.no_grad():
            yield
        self.scorer.train()
        for unit in self.scorer.modules():
            if isinstance(unit, FSDPModule):
                unit.unshard()  # ends any prefetch of a layer that did not run, whose weights would go stale
                unit.reshard()

    def local_shard(self, name: str, tensor: Tensor) -> LocalShard:
        """Return this rank's shard of the named parameter, or of a tensor that is sharded as it is."""
        return LocalShard(local(tensor.detach()), self.shard_specs[name].boxes(self.world.rank))

    def whole(self, name: str, tensor: Tensor | None) -> Tensor:
        """Gather a whole tensor on every rank. A stage that lacks the parameter passes None."""
        whole = torch.zeros(self.shard_specs[name].shape, device=self.world.device)
        if tensor is not None and name in self.counted:
            for box, values in self.local_shard(name, tensor).blocks():
                whole[index(box)] = values
        return self.world.sum(whole)

    def initialise(self, seed: int, names: Collection[str] | None = None) -> None:
        """Draw this rank's part of these parameters, or of all, from their specs."""
        specs = self.plain.specs()
        for name, weight in self.weights.items():
            if names is None or name in names:
                for box, values in self.local_shard(name, weight).blocks():
                    values.copy_(specs[name].initial(seed, name, box[0])[(slice(None), *index(box[1:]))])

    def assign(self, name: str, whole: Tensor | None) -> None:
        """Give a parameter the value that rank 0 passes. The others pass None."""
        whole = torch.zeros(self.shard_specs[name].shape) if whole is None else whole
        whole = self.world.sum(whole.to(self.world.device, torch.float32).contiguous())
        if name in self.weights:
            for box, values in self.local_shard(name, self.weights[name]).blocks():
                values.copy_(whole[index(box)])


class SplitModel(ParallelModel):
    """Tensor, context or pipeline parallelism: several ranks share each forward pass."""

    scorer: PipelineStage

    @functools.cached_property
    def pipeline(self) -> Pipeline | None:
        mesh = self.world.meshes and self.world.meshes.pipeline
        return Pipeline(self.scorer, mesh, self.world.device, self.before_micro_batch) if mesh else None

    def backward(self, batches: Sequence[Batch]) -> list[Tensor]:
        mine, places = zip(*map(self.scorer.cut, batches), strict=True)
        if self.pipeline is None:
            return self._joined(batches, places, super().backward(mine))
        token_losses = self.pipeline.backward(mine)
        for name, weight in self.weights.items():
            if len(self.shard_specs[name].stages) > 1 and weight.grad is not None:
                self.pipeline.sum_tied(local(weight.grad.detach()))
        return self._joined(batches, places, token_losses)

    def token_losses(self, batch: Batch) -> Tensor:
        mine, places = self.scorer.cut(batch)
        token_losses = self.pipeline.token_losses(mine) if self.pipeline else [super().token_losses(mine)]
        return self._joined([batch], [places], token_losses)[0]

    @contextmanager
    def network(self) -> Iterator[Denoiser]:
        """Yield a plain copy of the model, since a sampler's sequences have any length and use caches."""
        unsplit = copy.deepcopy(self.plain).eval()

        def gather(names: Iterable[str]) -> None:
            wholes = {name: self.whole(name, self.weights.get(name)) for name in names}
            unsplit.load_state_dict(wholes, strict=False, assign=True)

        def drop(layer: nn.Module, *_: object) -> None:
            layer.to_empty(device="meta")

        at_once = list(self.shard_specs)
        if sum(parameter.numel() for parameter in unsplit.parameters()) > _GATHERED_AT_ONCE:
            at_once = [name for name in at_once if not self.shard_specs[name].in_layer]
            for number, layer in enumerate(unsplit.layers):
                names = [name for name, _ in layer.named_parameters(f"layers.{number}")]
                layer.register_forward_pre_hook(lambda *_, names=names: gather(names))
                layer.register_forward_hook(drop)
        gather(at_once)
        yield unsplit

    def _joined(self, batches: Sequence[Batch], places: Sequence[Tensor], mine: list[Tensor]) -> list[Tensor]:
        """Return the losses of all tokens, from those that this rank scored, if any."""
        device = self.world.device
        meshes = self.world.meshes
        sizes = [len(batch.scored) for batch in batches]
        assert meshes
        token_losses = torch.zeros(sum(sizes), device=device)
        for losses, at, values in zip(token_losses.split(sizes), places, mine, strict=False):
            losses[at.to(device, non_blocking=True)] = values[: len(at)]
        for mesh in filter(None, (meshes.tensor, meshes.context, meshes.pipeline)):
            dist.all_reduce(token_losses, group=mesh.get_group())
        return list(token_losses.split(sizes))
