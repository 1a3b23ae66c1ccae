"""How many ways a run is split along each axis, where a rank stands on them, and which splits a model allows."""

import dataclasses
import math
from dataclasses import dataclass

from mdlm.errors import UserError
from mdlm.models import Denoiser, Transformer


@dataclass(frozen=True)
class Layout:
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
        return self.pipeline * self.readers * self.spans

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
        return rank // (self.readers * self.spans)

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
        if not isinstance(model, Transformer) or type(model).forward is not Transformer.forward:
            return (
                f"hardware.mesh.tensor, context and pipeline cut mdlm's Transformer apart, and cannot cut a "
                f"{type(model).__name__}. Leave them at 1, or choose another model."
            )
        if self.pipeline > len(model.layers):
            return (
                f"hardware.mesh.pipeline={self.pipeline} is more than model.layers={len(model.layers)}. "
                "Every stage needs a layer, so lower it."
            )
        heads, kv_heads, _ = (rows // model.head_dim for rows in model.get_submodule(_QKV).parts)  # type: ignore[union-attr]
        ff_dim = model.get_parameter(_DOWN).shape[1]
        if (most := math.gcd(kv_heads, ff_dim)) % self.tensor:
            return (
                f"hardware.mesh.tensor={self.tensor} must divide the model's {heads} query heads, {kv_heads} "
                f"key/value heads and model.ff_dim={ff_dim}. Use a divisor of {most}, or hardware.mesh.context."
            )
        if uneven := [length for length in lengths if length % self.spans]:
            return (
                f"hardware.mesh.context={self.context} × hardware.mesh.tensor={self.tensor} cuts a row into "
                f"{self.spans} equal spans, and rows have {uneven[0]:,} tokens. "
                f"Make trainer.seq_len, and the curriculum's lengths, a multiple of {self.spans}."
            )
        return None


_QKV, _DOWN = "layers.0.attention.qkv", "layers.0.mlp.down.weight"


def allowed(layouts: list[Layout], model: Denoiser, lengths: list[int]) -> list[Layout]:
    """Those that the model allows, which must include the first."""
    if obstacle := layouts[0].obstacle(model, lengths):
        raise UserError(obstacle)
    return [layout for layout in layouts if not layout.obstacle(model, lengths)]
