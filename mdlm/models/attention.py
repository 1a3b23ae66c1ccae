"""Rotary positions and the attention kernels. Shapes: B rows, H heads, L length, E head size."""

import functools
from collections.abc import Callable
from typing import Any, Protocol, TypeAlias

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

from mdlm.batch import Visibility
from mdlm.models.rope import RopeScaling

# None: all see all. Booleans, (B, 1, queries, keys), go to SDPA, and a block mask to flex attention.
Mask: TypeAlias = Tensor | BlockMask | None


class Cache(Protocol):
    """One layer's keys and values from earlier forward passes."""

    def update(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Take this pass's, (B, H, L, E), and return all that its queries attend to."""


def dense_mask(visibility: Visibility, queries: slice = slice(None)) -> Tensor:
    return visibility.dense(queries)


def block_mask(visibility: Visibility, queries: slice = slice(None)) -> BlockMask:
    turn, until, asking = visibility.turn, visibility.until, visibility.turn[:, queries].contiguous()

    def sees(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (turn[row, key] <= asking[row, query]) & (asking[row, query] <= until[row, key])

    create = _compiled(create_block_mask) if turn.is_cuda else create_block_mask
    return create(sees, len(turn), None, asking.shape[1], turn.shape[1], device=turn.device)


def attend(queries: Tensor, keys: Tensor, values: Tensor, mask: Mask) -> Tensor:
    grouped = queries.shape[1] != keys.shape[1]
    if not isinstance(mask, BlockMask):
        return scaled_dot_product_attention(queries, keys, values, attn_mask=mask, enable_gqa=grouped)
    # Flex attention is only fused when compiled; left alone it would form the whole score matrix.
    fuse = queries.is_cuda and not torch.compiler.is_compiling()
    kernel: Any = _compiled(flex_attention) if fuse else flex_attention
    return kernel(queries, keys, values, block_mask=mask, enable_gqa=grouped)


@functools.cache
def _compiled(function: Callable) -> Callable:
    return torch.compile(function)


def rotary_angles(
    positions: Tensor, head_dim: int, theta: float, scaling: RopeScaling | None = None
) -> tuple[Tensor, Tensor]:
    """(B, L) to the cosines and sines, (B, L, 1, E/2)."""
    frequencies = theta ** (-torch.arange(0, head_dim, 2, device=positions.device) / head_dim)
    angles = positions[:, :, None, None] * (scaling.applied(frequencies, theta) if scaling else frequencies)
    gain = scaling.gain if scaling else 1
    return gain * angles.cos(), gain * angles.sin()


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """RoPE on (B, L, H, E). Component j pairs with j + E/2, as in Llama's released weights."""
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)
