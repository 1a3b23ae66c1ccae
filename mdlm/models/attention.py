"""Attention masks, kernels and rotary positions. Shapes: B batch, H heads, L length, E head size."""

import functools
from collections.abc import Callable
from typing import Any, Protocol, TypeAlias

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

from mdlm.batch import Visibility
from mdlm.models.rope import RopeScaling
from mdlm.models.sparse_attention import sparse_attention

# None is full attention. Booleans, (B, 1, queries, keys), go to SDPA, and a block mask to flex attention.
Mask: TypeAlias = Tensor | BlockMask | None

_TILE = 128  # flex attention skips work in squares of this many queries and keys
_SPARSE_FROM = 512  # queries; fewer make too few tiles to skip


class Cache(Protocol):
    """One layer's keys and values from earlier forward passes."""

    def update(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Store the new keys and values, (B, H, L, E), and return all that the queries attend to."""


def dense_mask(visibility: Visibility, queries: slice = slice(None)) -> Tensor:
    return visibility.dense(queries)


def block_mask(visibility: Visibility, queries: slice = slice(None)) -> BlockMask:
    """Build flex attention's mask from the range of each tile's turns, with no length² work and no compiling."""
    turn = visibility.turn
    until = visibility.until
    query_turn = turn[:, queries].contiguous()

    def sees(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (turn[row, key] <= query_turn[row, query]) & (query_turn[row, query] <= until[row, key])

    query_min, query_max = (bound[:, None, :, None] for bound in _tile_ranges(query_turn))
    turn_min, turn_max = (bound[:, None, None, :] for bound in _tile_ranges(turn))
    until_min, until_max = (bound[:, None, None, :] for bound in _tile_ranges(until))
    # Both are (B, 1, query tiles, key tiles). A tile that is needed and not full is masked by `sees`.
    needed = (turn_min <= query_max) & (query_min <= until_max)
    full = (turn_max <= query_min) & (query_max <= until_min)
    lengths = query_turn.shape[1], turn.shape[1]
    full[:, :, lengths[0] // _TILE :] = False  # a tile that overhangs the end
    full[:, :, :, lengths[1] // _TILE :] = False
    return BlockMask.from_kv_blocks(
        *_listed(needed & ~full), *_listed(full), BLOCK_SIZE=_TILE, mask_mod=sees, seq_lengths=lengths
    )


def _tile_ranges(values: Tensor) -> tuple[Tensor, Tensor]:
    """Return each tile's minimum and maximum: (B, L) to (B, tiles)."""
    padding = values[:, -1:].expand(-1, -values.shape[1] % _TILE)
    return torch.cat([values, padding], dim=1).unflatten(1, (-1, _TILE)).aminmax(dim=2)


def _listed(tiles: Tensor) -> tuple[Tensor, Tensor]:
    """Return the number of chosen key tiles for each query tile, and their indices, which come first."""
    return tiles.sum(-1, dtype=torch.int32), tiles.int().argsort(dim=-1, descending=True, stable=True).int()


def visible_neighbours(x: Tensor, reach: int, mask: Tensor | BlockMask) -> Tensor:
    """Return whether each token of `x` may attend to each of its neighbours, (B, L, 2 reach + 1)."""
    batch_size, length = x.shape[:2]
    row = torch.arange(batch_size, device=x.device)[:, None, None]
    query = torch.arange(length, device=x.device)[:, None]
    key = (query + torch.arange(-reach, reach + 1, device=x.device)).clamp(0, length - 1)
    if isinstance(mask, BlockMask):
        return mask.mask_mod(row, row, query, key)
    return mask.expand(batch_size, 1, length, length)[row, 0, query, key]


def predecessors(positions: Tensor, mask: Mask | Visibility) -> Tensor:
    """Return the index whose output predicts each token under the logit shift: the one before it that it sees.

    In [noisy ; clean], that is the clean copy for a block's first token. The first token of a sequence or of a
    document has none, and takes its own output. So does the first of a forward pass that continues from a
    cache, which must therefore start one token early.
    """
    batch_size, length = positions.shape
    row = torch.arange(batch_size, device=positions.device)[:, None]
    query = torch.arange(length, device=positions.device)

    def sees(key: Tensor) -> Tensor | bool:
        if isinstance(mask, Visibility):
            return mask.sees(row, query, key)
        if isinstance(mask, BlockMask):
            return mask.mask_mod(row, row, query, key)
        return mask is None or mask.expand(batch_size, 1, length, -1)[row, 0, query, key]

    before = (query - 1).clamp(min=0)
    clean = (query - 1 + length // 2) % length
    wanted = positions - 1
    source = torch.where((positions[:, clean] == wanted) & sees(clean), clean, query)
    # A cache holds keys by position, which without one is the index too.
    return torch.where((positions[:, before] == wanted) & sees(wanted.clamp(min=0)), before, source)


def is_on_cpu(tensor: Tensor) -> bool:
    """The fake tensors of a dry run are not: they stand for any device."""
    return tensor.is_cpu and type(tensor) is Tensor


def attend(queries: Tensor, keys: Tensor, values: Tensor, mask: Mask, wanted: Tensor | None = None) -> Tensor:
    """`wanted`, (B, L) booleans, says which queries' results are read. The others may be anything."""
    group_size = queries.shape[1] // keys.shape[1]
    if isinstance(mask, BlockMask):
        is_eager_on_gpu = queries.is_cuda and not torch.compiler.is_compiling()
        kernel: Any = _fused_flex_attention() if is_eager_on_gpu else flex_attention
        # Below 128 queries torch would take its decoding kernel, which fails to compile for many grouped shapes.
        options = {"BACKEND": "TRITON"} if queries.is_cuda else None
        return kernel(
            queries, keys, values, block_mask=mask, enable_gqa=group_size > 1, kernel_options=options
        )
    can_skip = mask is not None or wanted is not None
    # In bf16 the tiles' gradients would add up with too few bits.
    if (
        can_skip
        and is_on_cpu(queries)
        and queries.dtype == torch.float32
        and queries.shape[2] >= _SPARSE_FROM
    ):
        return sparse_attention(queries, keys, values, mask, wanted)
    if group_size > 1 and queries.is_cuda and (mask is not None or queries.dtype == torch.float32):
        # The only fused kernel for these takes no grouped heads, and SDPA would keep length² scores.
        keys = keys.repeat_interleave(group_size, dim=1)
        values = values.repeat_interleave(group_size, dim=1)
        group_size = 1
    return scaled_dot_product_attention(queries, keys, values, attn_mask=mask, enable_gqa=group_size > 1)


@functools.cache
def _fused_flex_attention() -> Callable:
    """Compile flex attention, which would otherwise form all scores. `fullgraph` forbids falling back to that."""
    return compile_static(flex_attention, fullgraph=True)


def compile_static(function: Callable, **options: Any) -> Callable:
    """Compile `function` anew for each shape, so that a shape's kernels do not depend on earlier shapes."""
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 256)
    return torch.compile(function, dynamic=False, **options)


def rotary_angles(
    positions: Tensor, head_dim: int, theta: float, scaling: RopeScaling | None = None
) -> tuple[Tensor, Tensor]:
    """Return RoPE's cosines and sines: (B, L) to (B, L, 1, E/2)."""
    frequencies = theta ** (-torch.arange(0, head_dim, 2, device=positions.device) / head_dim)
    angles = positions[:, :, None, None] * (scaling.applied(frequencies, theta) if scaling else frequencies)
    gain = scaling.gain if scaling else 1
    return gain * angles.cos(), gain * angles.sin()


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Apply RoPE to (B, L, H, E). Component j pairs with j + E/2, as in Llama's released weights."""
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)
