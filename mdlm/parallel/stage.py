"""One rank's piece of a forward pass that several share: its stage's layers, on its span of each row.

Context parallelism gathers each layer's keys and values, and keeps the queries where they are (Llama 3, arXiv
2407.21783). That serves any attention pattern and any number of heads.
"""

import dataclasses
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Shard

from mdlm.batch import Batch, padding_for
from mdlm.loss import Scorer
from mdlm.loss.scorer import autocast
from mdlm.models import Transformer
from mdlm.models.shift import predecessors
from mdlm.parallel.world import DistContext


@dataclass(frozen=True)
class GatheredKeys:
    """In the place of a layer's cache, it gives attention the whole row's keys and values."""

    mesh: DeviceMesh

    def update(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        mine = DTensor.from_local(torch.stack([keys, values]), self.mesh, [Shard(3)], run_check=False)
        keys, values = mine.full_tensor(grad_placements=[Partial()])
        return keys, values


class PipelineStage(Scorer):
    """It follows `Transformer.forward`. Each token is scored where it lies, so no logits ever travel."""

    model: Transformer

    def __init__(self, whole: Scorer, world: DistContext, held: set[str]) -> None:
        """Takes `whole` apart, and keeps only the parameters in `held`."""
        super().__init__(whole.model, whole.cross_entropy, whole.dtype, whole.make_mask, whole.training_loss)
        assert world.meshes
        model, self.dims, self.rank = self.model, world.dims, world.rank
        stage, self.dim = self.dims.stage_of(world.rank), model.head().shape[1]
        self.is_first, self.is_last = stage == 0, stage == self.dims.pipeline - 1
        self.mine = self.dims.layers_of(stage, len(model.layers))
        self.keys = GatheredKeys(world.meshes.context) if world.meshes.context else None
        for index in set(range(len(model.layers))) - set(self.mine):
            model.layers[index] = nn.Identity()  # the other layers keep their names
        for name, module in list(model.named_children()):
            if {full for full, _ in module.named_parameters(name)} - held:
                setattr(model, name, None)

    def cut(self, batch: Batch) -> tuple[Batch, Tensor]:
        """On the host: the batch with only the tokens that this rank scores, and their places in its list."""
        rows, length = batch.tokens.shape
        span = _span(length, self.rank, self.dims.spans)
        width, row, column = span.stop - span.start, batch.scored // length, batch.scored % length
        if self.model.shift:
            column = predecessors(self._positions(batch).expand(rows, length), batch.visibility)[row, column]
        is_mine = (span.start <= column) & (column < span.stop) & (batch.weights != 0)
        places = is_mine.nonzero()[:, 0]
        padding = (0, padding_for(len(places), rows * width))
        lists = {
            "scored": row * width + column - span.start,
            "targets": batch.targets,
            "weights": batch.weights,
        }
        mine: Any = {name: nn.functional.pad(values[places], padding) for name, values in lists.items()}
        return dataclasses.replace(batch, **mine), places

    def stream_shape(self, batch: Batch) -> tuple[int, int, int]:
        return len(batch.tokens), batch.tokens.shape[1] // self.dims.spans, self.dim

    def forward(self, batch: Batch, x: Tensor | None = None) -> Any:
        """Takes a `cut` batch, and after the first stage the residual stream. Returns that stream, or on the last
        stage what a `Scorer` does."""
        model, length, positions = self.model, batch.tokens.shape[1], self._positions(batch)
        # Inside attention, the tensor ranks' spans are joined again.
        queries = _span(length, self.rank // self.dims.tensor, self.dims.context)
        mask = self.make_mask(batch.visibility, queries) if batch.visibility else None
        with autocast(batch.tokens.device, self.dtype):
            cos, sin = model.angles(positions[:, queries])
            x = self._embed(batch.tokens, positions) if x is None else x
            for index in self.mine:
                x = model.layers[index](x, cos, sin, mask, self.keys)
            if not self.is_last:
                return x
            hidden = model.norm(x.flatten(0, 1).index_select(0, batch.scored))
        return self.loss(hidden, batch)

    def _embed(self, tokens: Tensor, positions: Tensor) -> Tensor:
        span = _span(tokens.shape[1], self.rank, self.dims.spans)
        if type(self.model).embed is Transformer.embed:
            return self.model.embed(tokens[:, span], positions[:, span])
        return self.model.embed(tokens, positions)[:, span].contiguous()  # it may read the whole row

    @staticmethod
    def _positions(batch: Batch) -> Tensor:
        if batch.positions is None:
            return torch.arange(batch.tokens.shape[1], device=batch.tokens.device)[None]
        return batch.positions


def _span(length: int, which: int, count: int) -> slice:
    each = length // count
    return slice(which % count * each, (which % count + 1) * each)
