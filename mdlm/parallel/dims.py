"""How many ways a run is split along each axis, where a rank stands on them, and which splits a model allows."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

from mdlm.errors import UserError
from mdlm.models import Denoiser, Transformer
from mdlm.parallel import tensor_parallel


@dataclass(frozen=True)
class ParallelDims:
    """Ranks count up through the last axis first, so those that talk the most share a node."""

    pipeline: int = 1
    replicate: int = 1
    shard: int = 1
    context: int = 1
    tensor: int = 1

    def __str__(self) -> str:
        return " × ".join(f"{axis} {size}" for axis, size in dataclasses.asdict(self).items() if size > 1)

    @property
    def ranks(self) -> int:
        return self.pipeline * self.stage_ranks

    @property
    def stage_ranks(self) -> int:
        return self.readers * self.spans

    @property
    def readers(self) -> int:
        """The groups of ranks that a step's rows are dealt to."""
        return self.replicate * self.shard

    @property
    def spans(self) -> int:
        """The pieces that a row is cut into between layers."""
        return self.context * self.tensor

    @property
    def splits_passes(self) -> bool:
        """Whether a forward pass takes several ranks."""
        return self.ranks > self.readers

    def stage_of(self, rank: int) -> int:
        return rank // self.stage_ranks

    def reader_of(self, rank: int) -> int:
        return rank // self.spans % self.readers

    def leads(self, rank: int) -> bool:
        """True for one of the ranks that work on the same rows."""
        return self.stage_of(rank) == 0 and rank % self.spans == 0

    def layers_of(self, stage: int, layers: int) -> range:
        """The last stage also runs the head, so the first ones take the remainder."""
        return range(-(-layers * stage // self.pipeline), -(-layers * (stage + 1) // self.pipeline))

    def obstacle(self, model: Denoiser, lengths: list[int]) -> str | None:
        """Why this model cannot be split so, with rows of these lengths."""
        if not self.splits_passes:
            return None
        if not isinstance(model, Transformer) or not _keeps_its_plan(model, self.spans > 1):
            return (
                f"hardware.mesh.tensor, context and pipeline cut mdlm's Transformer apart, and cannot cut a "
                f"{type(model).__name__}, whose layers or forward differ. Leave them at 1, or choose another model."
            )
        return self._stage_obstacle(model) or self._span_obstacle(model, lengths)

    def _stage_obstacle(self, model: Transformer) -> str | None:
        if self.pipeline > len(model.layers):
            return (
                f"hardware.mesh.pipeline={self.pipeline} is more than model.layers={len(model.layers)}. "
                "Every stage needs a layer, so lower it."
            )
        first = [model.embedding, *model.layers[: len(self.layers_of(0, len(model.layers)))]]
        if self.pipeline > 1 and not any(p.requires_grad for module in first for p in module.parameters()):
            return f"With hardware.mesh.pipeline={self.pipeline}, the first stage has only frozen weights. Lower it."
        return None

    def _span_obstacle(self, model: Transformer, lengths: list[int]) -> str | None:
        if self.spans == 1:
            return None
        layer: Any = model.layers[0]
        heads, kv_heads, _ = (rows // model.head_dim for rows in layer.attention.qkv.parts)
        ff_dim = layer.mlp.down.in_features
        if (most := math.gcd(kv_heads, ff_dim)) % self.tensor:
            return (
                f"hardware.mesh.tensor={self.tensor} must divide the model's {heads} query heads, {kv_heads} "
                f"key/value heads and model.ff_dim={ff_dim}. Use a divisor of {most}, or hardware.mesh.context."
            )
        if uneven := [length for length in lengths if length % self.spans]:
            fix = f"Make trainer.seq_len, and the curriculum's lengths, a multiple of {self.spans}."
            return (
                f"hardware.mesh.context={self.context} × hardware.mesh.tensor={self.tensor} cuts a row into "
                f"{self.spans} equal spans, and rows have {uneven[0]:,} tokens. "
                + ("For these images, use shard or pipeline." if model.vocabulary.image else fix)
            )
        return None


def _keeps_its_plan(model: Transformer, cuts_layers: bool) -> bool:
    """A subclass may change how tokens go in. To be cut through, its layers must be Transformer's own."""
    if type(model).forward is not Transformer.forward or list(model.parameters(recurse=False)):
        return False
    if not cuts_layers:
        return True
    is_stock = all(
        type(module).__module__.startswith(("mdlm.", "torch.")) for module in model.layers.modules()
    )
    return is_stock and not model.reads_neighbours and not any(map(tensor_parallel.unplanned, model.layers))


def allowed(candidate_dims: list[ParallelDims], model: Denoiser, lengths: list[int]) -> list[ParallelDims]:
    """Those that the model allows, which must include the first."""
    if obstacle := candidate_dims[0].obstacle(model, lengths):
        raise UserError(obstacle)
    return [dims for dims in candidate_dims if not dims.obstacle(model, lengths)]
