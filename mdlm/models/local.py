"""A transformer that is handed each token's neighbours, so that a short run need not learn to fetch them."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.attention.flex_attention import BlockMask

from mdlm.errors import Count, Positive
from mdlm.models.attention import Cache, Mask, rotary_angles
from mdlm.models.denoiser import Denoiser, ParameterSpec, Role
from mdlm.models.norms import RMSNorm
from mdlm.models.transformer import Attention, SwiGLU, head_size
from mdlm.vocabulary import Vocabulary

_TAP_STD = 0.3


class ShortConvolution(nn.Module):
    """Adds a weighted sum of each channel's nearby values (a Canon layer: Allen-Zhu, 2025)."""

    def __init__(self, dim: int, reach: int) -> None:
        super().__init__()
        self.reach = reach
        self.taps = nn.Parameter(torch.empty(2 * reach + 1, dim))

    def forward(self, x: Tensor, seen: Tensor | None) -> Tensor:
        padded, length = F.pad(x, (0, 0, self.reach, self.reach)), x.shape[1]
        for index, tap in enumerate(self.taps):
            near = padded[:, index : index + length]
            x = x.addcmul(near if seen is None else near * seen[..., index, None], tap)
        return x


class LocalLayer(nn.Module):
    def __init__(self, dim: int, attention: Attention | None, reach: int, mlp: SwiGLU, eps: float) -> None:
        super().__init__()
        self.attention_norm = RMSNorm(dim, eps) if attention else None
        self.attention = attention
        self.mlp_norm = RMSNorm(dim, eps)
        self.convolution = ShortConvolution(dim, reach)
        self.mlp = mlp

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, mask: Mask, seen: Tensor | None) -> Tensor:
        if self.attention and self.attention_norm:
            x = x + self.attention(self.attention_norm(x), cos, sin, mask, None)
        return x + self.mlp(self.convolution(self.mlp_norm(x), seen))


class LocalTransformer(Denoiser):
    reads_neighbours = True

    def __init__(
        self,
        vocabulary: Vocabulary,
        dim: Count,
        layers: Count,
        heads: Count,
        ff_dim: Count,
        attention_every: Count = 1,
        convolution_reach: Count = 2,
        rope_theta: Positive = 10_000.0,
        norm_eps: Positive = 1e-6,
        embedding_std: Positive = Denoiser.embedding_std,
        init_scale: Positive = Denoiser.init_scale,
    ) -> None:
        super().__init__(vocabulary)
        self.head_dim, self.rope_theta = head_size(dim, heads), rope_theta
        self.embedding_std, self.init_scale = embedding_std, init_scale
        self.convolution_reach = convolution_reach
        self.attending = range(min(attention_every, layers) // 2, layers, attention_every)
        out_scale = 1 / math.sqrt(2 * layers)
        self.embedding = nn.Embedding(vocabulary.inputs, dim)
        self.layers = nn.ModuleList(
            LocalLayer(
                dim,
                Attention(dim, heads, heads, norm_eps, out_scale) if index in self.attending else None,
                convolution_reach,
                SwiGLU(dim, ff_dim, out_scale),
                norm_eps,
            )
            for index in range(layers)
        )
        self.norm = RMSNorm(dim, norm_eps)

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor | None = None,
        mask: Mask = None,
        caches: Sequence[Cache] | None = None,
    ) -> Tensor:
        """It always runs whole rows, so there is nothing for `caches` to keep."""
        if positions is None:
            positions = torch.arange(tokens.shape[1], device=tokens.device)[None]
        cos, sin = rotary_angles(positions, self.head_dim, self.rope_theta)
        x = self.embedding(tokens).float()
        seen = None if mask is None else _seen(tokens, self.convolution_reach, mask)
        for layer in self.layers:
            x = layer(x, cos, sin, mask, seen)
        return self.norm(x)

    def head(self) -> Tensor:
        return self.embedding.weight

    def flops_per_token(self, attended: float) -> float:
        return super().flops_per_token(attended * len(self.attending) / len(self.layers))

    def _spec(self, name: str, parameter: Tensor) -> ParameterSpec:
        if name.endswith("taps"):
            return ParameterSpec(Role.VECTOR, tuple(parameter.shape), std=_TAP_STD)
        return super()._spec(name, parameter)


def _seen(tokens: Tensor, reach: int, mask: Tensor | BlockMask) -> Tensor:
    """(rows, length, 2 reach + 1): whether a token may see each of its neighbours."""
    rows, length = tokens.shape
    row, query = (torch.arange(size, device=tokens.device) for size in (rows, length))
    row, query = row[:, None, None], query[:, None]
    key = (query + torch.arange(-reach, reach + 1, device=tokens.device)).clamp(0, length - 1)
    if isinstance(mask, BlockMask):
        return mask.mask_mod(row, row, query, key)
    return mask.expand(rows, 1, length, length)[row, 0, query, key]
