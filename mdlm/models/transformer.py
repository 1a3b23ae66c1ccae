"""The default network: a bidirectional pre-norm transformer with no time input."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mdlm.errors import Count, Positive, UserError
from mdlm.models.attention import Cache, Mask, attend, rotary_angles, rotate
from mdlm.models.denoiser import Denoiser, Projection
from mdlm.models.rope import RopeScaling
from mdlm.models.shift import predecessors
from mdlm.vocabulary import Vocabulary


class RMSNorm(nn.RMSNorm):
    """Always in float32, whatever the precision of its input and gain."""

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x.float(), self.normalized_shape, self.weight.float(), self.eps)


def head_size(dim: int, heads: int, head_dim: int | None = None) -> int:
    if head_dim and head_dim % 2:
        raise UserError(f"model.head_dim={head_dim} is odd, and RoPE turns pairs. Make it even.")
    if not head_dim and dim % (2 * heads):
        raise UserError(
            f"model.dim={dim} does not split into model.heads={heads} heads of an even size. "
            f"Make model.dim a multiple of {2 * heads}."
        )
    return head_dim or dim // heads


def _projection(inputs: int, parts: Sequence[int], bias: bool, init_scale: float = 1.0) -> Projection:
    projection = Projection(inputs, parts, init_scale)
    if bias:
        projection.bias = nn.Parameter(torch.zeros(sum(parts)))
    return projection


class Attention(nn.Module):
    def __init__(
        self,
        dim: int,
        heads: int,
        kv_heads: int,
        eps: float,
        out_scale: float,
        head_dim: int | None = None,
        qk_norm: bool = True,
        qkv_bias: bool = False,
        out_bias: bool = False,
    ) -> None:
        super().__init__()
        self.head_dim = head_dim or dim // heads
        self.qkv = _projection(
            dim, [count * self.head_dim for count in (heads, kv_heads, kv_heads)], qkv_bias
        )
        self.query_norm = RMSNorm(self.head_dim, eps) if qk_norm else nn.Identity()
        self.key_norm = RMSNorm(self.head_dim, eps) if qk_norm else nn.Identity()
        self.out = _projection(heads * self.head_dim, [dim], out_bias, out_scale)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, mask: Mask, cache: Cache | None) -> Tensor:
        q, k, v = (part.unflatten(-1, (-1, self.head_dim)) for part in self.qkv(x).split(self.qkv.parts, -1))
        q = rotate(self.query_norm(q), cos, sin).to(v.dtype)
        k = rotate(self.key_norm(k), cos, sin).to(v.dtype)
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)  # (rows, heads, length, head_dim)
        if cache is not None:
            k, v = cache.update(k, v)
        return self.out(attend(q, k, v, mask).transpose(1, 2).flatten(2))


class SwiGLU(nn.Module):
    def __init__(self, dim: int, ff_dim: int, out_scale: float, bias: bool = False) -> None:
        super().__init__()
        self.gate_up = _projection(dim, [ff_dim, ff_dim], bias)
        self.down = _projection(ff_dim, [dim], bias, out_scale)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.gate_up(x).chunk(2, dim=-1)
        return self.down(F.silu(gate) * up)


class Layer(nn.Module):
    def __init__(self, dim: int, attention: Attention, mlp: SwiGLU, eps: float) -> None:
        super().__init__()
        self.attention_norm = RMSNorm(dim, eps)
        self.attention = attention
        self.mlp_norm = RMSNorm(dim, eps)
        self.mlp = mlp

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, mask: Mask, cache: Cache | None) -> Tensor:
        x = x + self.attention(self.attention_norm(x), cos, sin, mask, cache)
        return x + self.mlp(self.mlp_norm(x))


class Transformer(Denoiser):
    def __init__(
        self,
        vocabulary: Vocabulary,
        dim: Count,
        layers: Count,
        heads: Count,
        ff_dim: Count,
        kv_heads: Count | None = None,
        tied_head: bool = True,
        rope_theta: Positive = 10_000.0,
        norm_eps: Positive = 1e-6,
        embedding_std: Positive = Denoiser.embedding_std,
        init_scale: Positive = Denoiser.init_scale,
        head_dim: Count | None = None,
        qk_norm: bool = True,
        qkv_bias: bool = False,
        out_bias: bool = False,
        mlp_bias: bool = False,
        rope_scaling: RopeScaling | None = None,
        shift: bool = False,
    ) -> None:
        super().__init__(vocabulary)
        kv_heads = kv_heads or heads
        head_dim = head_size(dim, heads, head_dim)
        if heads % kv_heads:
            raise UserError(f"model.kv_heads={kv_heads} must divide model.heads={heads}. Change one of them.")
        self.heads, self.head_dim, self.shift = heads, head_dim, shift
        self.rope_theta, self.rope_scaling = rope_theta, rope_scaling
        self.embedding_std, self.init_scale = embedding_std, init_scale
        out_scale = 1 / math.sqrt(2 * layers)  # keeps the residual stream's variance level with depth (GPT-2)
        self.embedding = nn.Embedding(vocabulary.inputs, dim)
        self.layers = nn.ModuleList(
            Layer(
                dim,
                Attention(dim, heads, kv_heads, norm_eps, out_scale, head_dim, qk_norm, qkv_bias, out_bias),
                SwiGLU(dim, ff_dim, out_scale, mlp_bias),
                norm_eps,
            )
            for _ in range(layers)
        )
        self.norm = RMSNorm(dim, norm_eps)
        self.output = None if tied_head else nn.Linear(dim, vocabulary.size, bias=False)

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor | None = None,
        mask: Mask = None,
        caches: Sequence[Cache] | None = None,
    ) -> Tensor:
        if positions is None:
            positions = torch.arange(tokens.shape[1], device=tokens.device)[None]
        cos, sin = self.angles(positions)
        x = self.embed(tokens, positions)
        for index, layer in enumerate(self.layers):
            x = layer(x, cos, sin, mask, caches[index] if caches else None)
        if self.shift:
            x = x.take_along_dim(predecessors(positions.expand_as(tokens), mask)[..., None], dim=1)
        return self.norm(x)

    def embed(self, tokens: Tensor, positions: Tensor) -> Tensor:
        return self.embedding(tokens).float()  # the residual stream is float32 at any precision

    def angles(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        return rotary_angles(positions, self.head_dim, self.rope_theta, self.rope_scaling)

    def head(self) -> Tensor:
        return (self.output or self.embedding).weight

    def flops_per_token(self, attended: float) -> float:
        return super().flops_per_token(0) + 12 * len(self.layers) * self.heads * self.head_dim * attended
