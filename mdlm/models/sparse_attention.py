"""Attention on a CPU that skips the keys which a mask hides, and the queries whose results nobody reads.

On a GPU flex attention does the first. It has no backward pass on a CPU, where this runs SDPA's kernel on one tile of
queries at a time. It is one operator, so that a compiled layer keeps one graph whatever the mask holds.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

_TILE = 256  # queries
_forward_kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_backward_kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward

Index = tuple[slice, slice, Tensor | slice]  # into (B, H, L, ...)


def sparse_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, wanted: Tensor | None) -> Tensor:
    """Attend from the queries that are `wanted`, (B, L) booleans. The others' results are 0."""
    if mask is not None:
        mask = mask.expand(len(q), 1, q.shape[2], k.shape[2])
    return _attend(q, k, v, mask, wanted)[0]


def _tiles(q: Tensor, mask: Tensor | None, wanted: Tensor | None) -> Iterator[tuple[Index, Index, Any]]:
    """Yield some queries of one sequence, the keys that any of them sees, and what is added to their scores."""
    for index in range(len(q)):
        sequence = slice(index, index + 1), slice(None)
        queries = torch.arange(q.shape[2]) if wanted is None else wanted[index].nonzero()[:, 0]
        if not len(queries):
            continue
        if mask is None:
            yield (*sequence, queries), (*sequence, slice(None)), None
            continue
        for tile in queries.split(_TILE):
            sees = mask[index, 0].index_select(0, tile)
            keys = sees.view(torch.uint8).amax(0).nonzero()[:, 0]
            bias = torch.where(sees.index_select(1, keys), 0.0, -math.inf).to(q.dtype)
            yield (*sequence, tile), (*sequence, keys), bias


def _results(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    """Return zeros for the output, and for the log of each query's softmax divisor."""
    return torch.zeros_like(q), q.new_zeros(q.shape[:3])


@torch.library.custom_op("mdlm::sparse_attention", mutates_args=())
def _attend(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, wanted: Tensor | None
) -> tuple[Tensor, Tensor]:
    out, log_sums = _results(q)
    for queries, keys, bias in _tiles(q, mask, wanted):
        out[queries], log_sums[queries] = _forward_kernel(q[queries], k[keys], v[keys], attn_mask=bias)
    return out, log_sums


def _zero_gradients(upstream: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: Any) -> list[Tensor]:
    return [torch.zeros_like(each) for each in (q, k, v)]


@torch.library.custom_op("mdlm::sparse_attention_backward", mutates_args=())
def _gradients(
    upstream: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    wanted: Tensor | None,
    out: Tensor,
    log_sums: Tensor,
) -> list[Tensor]:
    q_grad, k_grad, v_grad = _zero_gradients(upstream, q, k, v)
    for queries, keys, bias in _tiles(q, mask, wanted):
        operands = upstream[queries], q[queries], k[keys], v[keys], out[queries], log_sums[queries]
        q_grad[queries], of_keys, of_values = _backward_kernel(*operands, 0.0, False, attn_mask=bias)
        k_grad[keys] += of_keys
        v_grad[keys] += of_values
    return [q_grad, k_grad, v_grad]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs, *output)


def _backward(ctx: Any, upstream: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    return *_gradients(upstream, *ctx.saved_tensors), None, None


_attend.register_fake(_results)
_gradients.register_fake(_zero_gradients)
_attend.register_autograd(_backward, setup_context=_save)
