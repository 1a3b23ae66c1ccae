"""The transformer, told where each pixel lies and which class it belongs to."""

from typing import Literal

import torch
from torch import Tensor, nn

from mdlm.errors import Count, Positive, UserError
from mdlm.models.attention import rotary_angles
from mdlm.models.transformer import Transformer
from mdlm.vocabulary import Vocabulary


class ImageTransformer(Transformer):
    """Adds the label's embedding at every position, so that attention need not learn to fetch it."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        dim: Count,
        layers: Count,
        heads: Count,
        ff_dim: Count,
        kv_heads: Count | None = None,
        tied_head: bool = False,
        rope_theta: Positive = 10_000.0,
        norm_eps: Positive = 1e-6,
        embedding_std: Positive = Transformer.embedding_std,
        init_scale: Positive = Transformer.init_scale,
        rope_axes: Literal[1, 2] = 1,
        learned_positions: bool = False,
    ) -> None:
        if vocabulary.image is None:
            raise UserError("This model reads images, and the data is not. Choose data=mnist, or model=tiny.")
        super().__init__(
            vocabulary,
            dim,
            layers,
            heads,
            ff_dim,
            kv_heads,
            tied_head,
            rope_theta,
            norm_eps,
            embedding_std,
            init_scale,
        )
        if self.head_dim % (2 * rope_axes):
            raise UserError(
                f"model.rope_axes=2 needs heads of a size that 4 divides. Make model.dim a multiple of {4 * heads}."
            )
        self.image, self.rope_axes = vocabulary.image, rope_axes
        self.label_embedding = nn.Embedding(1 + self.image.classes, dim)  # the null label first
        self.position_embedding = nn.Embedding(self.image.length, dim) if learned_positions else None

    def embed(self, tokens: Tensor, positions: Tensor) -> Tensor:
        # The label is a row's largest id, wherever an objective's layout has put it.
        labels = (tokens.amax(dim=1, keepdim=True) - self.vocabulary.mask_id).clamp_min(0)
        x = super().embed(tokens, positions) + self.label_embedding(labels)
        return x if self.position_embedding is None else x + self.position_embedding(positions)

    def angles(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        if self.rope_axes == 1:
            return super().angles(positions)
        # Half of each head turns with the line and half with the column (axial RoPE, arXiv 2403.13298).
        axes = (positions - 1) // self.image.width, (positions - 1) % self.image.width
        cos, sin = zip(
            *(rotary_angles(axis, self.head_dim // 2, self.rope_theta) for axis in axes), strict=True
        )
        return torch.cat(cos, dim=-1), torch.cat(sin, dim=-1)
