"""The modules that a transformer's layers are made of. Shapes: B batch, H heads, L length, E head size."""

from collections.abc import Callable, Sequence
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mdlm.errors import UserError
from mdlm.models.attention import Cache, Mask, attend, rotate


class Projection(nn.Linear):
    """Several linear maps of one input, fused into one product. Muon still treats them one by one."""

    def __init__(
        self, inputs: int, parts: Sequence[int], init_scale: float = 1.0, bias: bool = False
    ) -> None:
        super().__init__(inputs, sum(parts), bias)
        self.parts = tuple(parts)
        self.init_scale = init_scale


class Norm(nn.Module):
    """Normalises the last dimension in float32, whatever the precision of the input and the weights."""

    kernel: ClassVar[Callable[..., Tensor]]

    def __init__(self, dim: int, eps: float, gain: bool = True, bias: bool = False) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(dim)) if gain else None
        self.bias = nn.Parameter(torch.zeros(dim)) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        gain = None if self.weight is None else self.weight.float()
        x = self.kernel(x.float(), x.shape[-1:], gain, eps=self.eps)
        return x if self.bias is None else x + self.bias


class RMSNorm(Norm):
    kernel = staticmethod(F.rms_norm)


class LayerNorm(Norm):
    kernel = staticmethod(F.layer_norm)


def head_size(dim: int, heads: int, head_dim: int | None, rotary: bool = True) -> int:
    multiple = 2 if rotary else 1
    if head_dim and head_dim % multiple:
        raise UserError(f"model.head_dim={head_dim} is odd, and RoPE turns pairs. Make it even.")
    if not head_dim and dim % (multiple * heads):
        kind = "heads of an even size" if rotary else "heads"
        raise UserError(
            f"model.dim={dim} does not split into model.heads={heads} {kind}. "
            f"Make model.dim a multiple of {multiple * heads}."
        )
    return head_dim or dim // heads


class Attention(nn.Module):
    def __init__(
        self,
        dim: int,
        heads: int,
        kv_heads: int,
        head_dim: int,
        eps: float,
        out_scale: float,
        qk_norm: bool = True,
        qkv_bias: bool = False,
        out_bias: bool = False,
    ) -> None:
        super().__init__()
        self.head_dim = head_dim
        self.qkv = Projection(dim, [count * head_dim for count in (heads, kv_heads, kv_heads)], bias=qkv_bias)
        self.query_norm = RMSNorm(head_dim, eps) if qk_norm else nn.Identity()
        self.key_norm = RMSNorm(head_dim, eps) if qk_norm else nn.Identity()
        self.out = Projection(heads * head_dim, [dim], out_scale, out_bias)

    def forward(
        self,
        x: Tensor,
        cos: Tensor | None,
        sin: Tensor | None,
        mask: Mask,
        cache: Cache | None,
        wanted: Tensor | None = None,
    ) -> Tensor:
        q, k, v = (part.unflatten(-1, (-1, self.head_dim)) for part in self.qkv(x).split(self.qkv.parts, -1))
        q, k = self.query_norm(q), self.key_norm(k)
        if cos is not None and sin is not None:
            q, k = rotate(q, cos, sin), rotate(k, cos, sin)
        q, k, v = (part.to(v.dtype).transpose(1, 2) for part in (q, k, v))  # (B, H, L, E)
        if cache is not None:
            k, v = cache.update(k, v)
        return self.out(attend(q, k, v, mask, wanted).transpose(1, 2).flatten(2))


class SwiGLU(nn.Module):
    def __init__(self, dim: int, ff_dim: int, out_scale: float, bias: bool = False) -> None:
        super().__init__()
        self.gate_up = Projection(dim, [ff_dim, ff_dim], bias=bias)
        self.down = Projection(ff_dim, [dim], out_scale, bias)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.gate_up(x).chunk(2, dim=-1)
        return self.down(F.silu(gate) * up)


class PlainMLP(nn.Module):
    def __init__(self, dim: int, ff_dim: int, out_scale: float, bias: bool, activation: nn.Module) -> None:
        super().__init__()
        self.up = Projection(dim, [ff_dim], bias=bias)
        self.activation = activation
        self.down = Projection(ff_dim, [dim], out_scale, bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(self.activation(self.up(x)))


class ShortConvolution(nn.Module):
    """Adds a weighted sum of each channel's nearby values (a Canon layer: Allen-Zhu, 2025)."""

    def __init__(self, dim: int, reach: int) -> None:
        super().__init__()
        self.reach = reach
        self.taps = nn.Parameter(torch.empty(2 * reach + 1, dim))

    def forward(self, x: Tensor, visible: Tensor | None) -> Tensor:
        """`visible`, (B, L, taps), leaves out the neighbours that attention may not see either."""
        padded = F.pad(x, (0, 0, self.reach, self.reach))
        for index, tap in enumerate(self.taps):
            near = padded[:, index : index + x.shape[1]]
            x = x.addcmul(near if visible is None else near * visible[..., index, None], tap)
        return x


class Layer(nn.Module):
    def __init__(
        self,
        attention: Attention | None,
        convolution: ShortConvolution | None,
        mlp: nn.Module,
        make_norm: Callable[[], Norm],
    ) -> None:
        super().__init__()
        self.attention_norm = make_norm() if attention else None
        self.attention = attention
        self.mlp_norm = make_norm()
        self.convolution = convolution
        self.mlp = mlp

    def forward(
        self,
        x: Tensor,
        cos: Tensor | None,
        sin: Tensor | None,
        mask: Mask,
        cache: Cache | None,
        visible: Tensor | None = None,
        scored: Tensor | None = None,
    ) -> Tensor:
        """With n flat positions in `scored`, return only those, (n, D), and skip the work that they do not need."""
        wanted = None
        if scored is not None and self.convolution is None:
            wanted = x.new_zeros(x.shape[:2], dtype=torch.bool).flatten().index_fill(0, scored, True)
            wanted = wanted.view(x.shape[:2])
        if self.attention is not None and self.attention_norm is not None:
            x = x + self.attention(self.attention_norm(x), cos, sin, mask, cache, wanted)
        normed = self.mlp_norm(x)
        if self.convolution is not None:
            normed = self.convolution(normed, visible)
        if scored is not None:
            x, normed = (each.flatten(0, 1).index_select(0, scored) for each in (x, normed))
        return x + self.mlp(normed)
