"""A transformer for class-conditional images, with optional 2-D positions."""

import inspect
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor, nn

from mdlm.errors import UserError
from mdlm.models.attention import rotary_angles
from mdlm.models.transformer import Transformer
from mdlm.vocabulary import Vocabulary


def _with_transformers_options(init: Callable[..., None]) -> Callable[..., None]:
    """Spell `**options` out in the signature, which is what config keys are checked against."""
    *own, _ = inspect.signature(init).parameters.values()
    inherited = inspect.signature(Transformer).parameters.values()
    names = {each.name for each in own}
    rest = [each.replace(kind=each.KEYWORD_ONLY) for each in inherited if each.name not in names]
    vars(init)["__signature__"] = inspect.Signature([*own, *rest])
    init.__annotations__ |= {each.name: each.annotation for each in rest}
    return init


class ImageTransformer(Transformer):
    """Adds the label's embedding at every position, so that attention need not learn to fetch it."""

    @_with_transformers_options
    def __init__(
        self,
        vocabulary: Vocabulary,
        *,
        tied_head: bool = False,
        rope_axes: Literal[1, 2] = 1,
        learned_positions: bool = False,  # the table is as long as an image's sequence
        **options: Any,
    ) -> None:
        if (image := vocabulary.image) is None:
            raise UserError("This model reads images, and the data is not. Choose data=mnist, or model=tiny.")
        table = image.length if learned_positions else None
        super().__init__(vocabulary, tied_head=tied_head, learned_positions=table, **options)
        if rope_axes == 2 and self.rope_theta is None:
            raise UserError(
                "model.rope_axes=2 needs RoPE, and model.rope_theta=null turns it off. Set model.rope_axes=1."
            )
        if rope_axes == 2 and self.head_dim % 4:
            raise UserError(
                f"model.rope_axes=2 needs heads of a size that 4 divides, not {self.head_dim}. "
                f"Make model.dim a multiple of {4 * self.heads}, or set model.head_dim."
            )
        self.image = image
        self.rope_axes = rope_axes
        self.label_embedding = nn.Embedding(1 + image.classes, options["dim"])  # the null label first

    @property
    def cacheable(self) -> bool:
        return False  # a part of a sequence lacks the label

    def embed(self, tokens: Tensor, positions: Tensor) -> Tensor:
        # The label is a sequence's largest id, wherever an objective's layout has put it.
        labels = (tokens.amax(dim=1, keepdim=True) - self.vocabulary.mask_id).clamp_min(0)
        return super().embed(tokens, positions) + self.label_embedding(labels)

    def angles(self, positions: Tensor) -> tuple[Tensor, Tensor] | tuple[None, None]:
        if self.rope_axes == 1 or self.rope_theta is None:
            return super().angles(positions)
        # Half of each head turns with the line and half with the column (axial RoPE, arXiv 2403.13298).
        axes = (positions - 1) // self.image.width, (positions - 1) % self.image.width
        halves = (
            rotary_angles(axis, self.head_dim // 2, self.rope_theta, self.rope_scaling) for axis in axes
        )
        cos, sin = zip(*halves, strict=True)
        return torch.cat(cos, dim=-1), torch.cat(sin, dim=-1)
