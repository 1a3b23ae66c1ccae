"""Cuts a row into the spans that are finished one after another, and finds what the network sees of each."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Span:
    """Three nested ranges of a row's positions."""

    decoded: range  # where tokens are being revealed
    block: range  # whose keys and values depend on those tokens
    window: range  # the network's input, at most a context long


def whole_row_spans(masked: np.ndarray, context: int, size: int | None) -> Iterator[Span]:
    """Under full attention. A row longer than the context is filled half a context at a time."""
    length = len(masked)
    size = min(size or length, length if length <= context else (context + 1) // 2)
    stop = 0
    while (first := _next_mask(masked, stop)) is not None:
        stop = min(first + size, length)
        start = max(0, min(first - context // 2, length - context))
        window = range(start, min(start + context, length))
        yield Span(range(first, stop), window, window)


def block_causal_spans(masked: np.ndarray, context: int, size: int | None, block_size: int) -> Iterator[Span]:
    """Where a block sees itself and those before it.

    Past the context, the window jumps by half a context and the cache is rebuilt. Evicting old keys instead
    would not be exact: the keys that stay have seen them.
    """
    jump = max(1, context // 2 // block_size) * block_size
    stop = 0
    while (first := _next_mask(masked, stop)) is not None:
        block_start = first - first % block_size
        end = min(block_start + block_size, len(masked))
        stop = min(first + (size or block_size), end)
        start = max(0, -(-(end - context) // jump) * jump)
        yield Span(range(first, stop), range(block_start, end), range(start, end))


def _next_mask(masked: np.ndarray, start: int) -> int | None:
    return start + int(masked[start:].argmax()) if masked[start:].any() else None
