"""A denoiser as samplers run it: sequences of unequal length, in the layout that its objective trained it on."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from mdlm.diffusion import Blocks, Factorization, NextToken, WholeRow
from mdlm.errors import UserError
from mdlm.loss.scorer import autocast
from mdlm.models import Denoiser

TOKENS_A_PASS = 8192  # sets the default batch size
# What a forward pass costs whatever its size, in tokens: reading the weights, and on a GPU launching the kernels.
_TOKENS_A_PASS_COSTS = {"cpu": 128, "cuda": 4096}


@dataclass(frozen=True)
class Span:
    """A part of a sequence that is finished before the next, as three nested ranges of positions."""

    decoded: range  # where tokens are being revealed
    block: range  # whose keys and values depend on those tokens
    window: range  # the network's input, at most a context long


@dataclass(frozen=True)
class DecodeRequest:
    """One sequence's part in a forward pass. Positions count from the start of its window."""

    tokens: np.ndarray  # the whole window
    masked: np.ndarray
    wanted: np.ndarray  # the positions whose hidden states are needed
    start: int = 0  # positions from `start` to `stop` are run, and the others' keys come from the cache
    stop: int | None = None
    cache_index: int = 0


class KeyValues:
    """One layer's keys and values for a batch, with a slot for each position of each sequence's window."""

    def __init__(self, batch_size: int, length: int) -> None:
        self.batch_size = batch_size
        self.length = length
        self.stores: list[Tensor] = []

    def at(self, indices: Tensor, slots: Tensor, width: int) -> "KeyValues":
        """Aim the next update at (B,) rising sequence indices and (B, L) slots. It will read `width` keys."""
        self.target = indices, slots, width
        return self

    def update(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        indices, slots, width = self.target
        if not self.stores:  # padding has the slot -1, a spare one at the end
            shape = (self.batch_size, keys.shape[1], self.length + 1, keys.shape[3])
            self.stores = [keys.new_zeros(shape), values.new_zeros(shape)]
        for store, new in zip(self.stores, (keys, values), strict=True):
            store[indices[:, None], :, slots] = new.transpose(1, 2)
        read = slice(None) if len(indices) == self.batch_size else indices  # a slice does not copy
        return self.stores[0][read, :, :width], self.stores[1][read, :, :width]


@dataclass(frozen=True)
class Network:
    model: Denoiser
    factorization: Factorization
    context: int
    dtype: torch.dtype = torch.float32
    stop_ids: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        self.model.check_length(self.context)  # no window is longer

    @property
    def device(self) -> torch.device:
        return self.model.head().device

    @property
    def sees_ahead(self) -> bool:
        """Whether attention is full, and not causal between blocks or tokens."""
        if not isinstance(self.factorization, WholeRow | Blocks | NextToken):
            raise UserError(
                f"The samplers cannot feed a model trained with {type(self.factorization).__name__}. "
                "Derive that class from WholeRow, Blocks or NextToken."
            )
        return isinstance(self.factorization, WholeRow)

    def spans(self, masked: np.ndarray, size: int | None) -> Iterator[Span]:
        """Yield spans of at most `size` positions that cover every mask, from left to right."""
        span_from = self._full_attention_span if self.sees_ahead else self._block_causal_span
        stop = 0
        while masked[stop:].any():
            span = span_from(stop + int(masked[stop:].argmax()), len(masked), size)
            yield span
            stop = span.decoded.stop

    def _full_attention_span(self, first: int, length: int, size: int | None) -> Span:
        """A sequence that is longer than the context is filled half a context at a time."""
        size = min(size or length, length if length <= self.context else (self.context + 1) // 2)
        start = max(0, min(first - self.context // 2, length - self.context))
        window = range(start, min(start + self.context, length))
        return Span(range(first, min(first + size, length)), window, window)

    def _block_causal_span(self, first: int, length: int, size: int | None) -> Span:
        """Past the context, the window jumps by half a context and the cache is rebuilt.

        Evicting old keys instead would not be exact, since the keys that stay have seen them.
        """
        block_size = self.factorization.block_length(self.context)
        block_start = first - first % block_size
        end = min(block_start + block_size, length)
        jump = max(1, self.context // 2 // block_size) * block_size
        window = range(max(0, math.ceil((end - self.context) / jump) * jump), end)
        block = range(block_start, end) if self.model.cacheable else window
        return Span(range(first, min(first + (size or block_size), end)), block, window)

    def hidden(self, requests: Sequence[DecodeRequest], caches: Sequence[KeyValues] | None = None) -> Tensor:
        """Return the (n, dim) hidden states of all wanted positions, in order. Those of a like size share a pass."""
        states: dict[int, Tensor] = {}
        for group in self._groups(requests):
            members = [requests[index] for index in group]
            hidden = self._forward(members, caches)
            states.update(zip(group, hidden.split([len(each.wanted) for each in members]), strict=True))
        return torch.cat([states[index] for index in range(len(requests))])

    def _groups(self, requests: Sequence[DecodeRequest]) -> list[list[int]]:
        """Return the indices of each pass's requests. Padding is accepted where it costs less than another pass."""
        overhead = _TOKENS_A_PASS_COSTS.get(self.device.type, _TOKENS_A_PASS_COSTS["cuda"])
        keys_a_token_costs = 6 * self.model.head().shape[1]  # attending to so many is as dear as its matrices
        shapes = np.array(
            [((each.stop or len(each.tokens)) - each.start, len(each.tokens)) for each in requests]
        )

        def cost(shape: np.ndarray) -> float:
            width, keys = shape
            return width * (1 + keys / keys_a_token_costs)

        falling = sorted(range(len(requests)), key=lambda index: -cost(shapes[index]))
        groups: list[list[int]] = []
        for place, index in enumerate(falling):
            left = len(falling) - place
            if not groups or left * (cost(shapes[groups[-1][0]]) - cost(shapes[index])) > overhead:
                groups.append([])
            groups[-1].append(index)
        return [sorted(group, key=lambda index: requests[index].cache_index) for group in groups]

    def _forward(self, requests: Sequence[DecodeRequest], caches: Sequence[KeyValues] | None) -> Tensor:
        shift = int(getattr(self.model, "shift", False))  # such a model reads a token from the output before
        lengths = np.array([len(request.tokens) for request in requests])
        starts = np.array([max(request.start - shift, 0) for request in requests])
        stops = np.array([request.stop or len(request.tokens) for request in requests])
        width = (stops - starts).max()
        positions = starts[:, None] + np.arange(width)
        positions[positions >= stops[:, None]] = -1
        tokens = np.zeros_like(positions)
        wanted = []
        for index, (request, start, stop) in enumerate(zip(requests, starts, stops, strict=True)):
            tokens[index, : stop - start] = self._input(request)[start:stop]
            wanted.append(index * width - start + request.wanted)

        # A query sees the keys up to the end of its block, and none of the padding after its sequence.
        keys = int(lengths.max())
        ends = lengths[:, None]
        if not self.sees_ahead:
            block_size = self.factorization.block_length(self.context)
            ends = np.minimum(ends, (positions.clip(0) // block_size + 1) * block_size)
        mask = None
        if ends.min() < keys:
            mask = torch.arange(keys, device=self.device) < self._tensor(ends)[:, None, :, None]

        slots = self._tensor(positions)
        if caches:
            indices = self._tensor(np.array([request.cache_index for request in requests]))
            caches = [cache.at(indices, slots, keys) for cache in caches]
        conditioning = {}
        if self.model.reads_time:
            conditioning["time"] = np.array([self._masking_rate(request.masked) for request in requests])
        scored = self._tensor(np.concatenate(wanted))
        return self.model.hidden_at(
            scored, self._tensor(tokens), slots.clamp(min=0), mask, caches, **conditioning
        )

    def logits(self, hidden: Tensor) -> Tensor:
        """Apply the head in its own precision. Autocast would round the logits, and copy the head each step."""
        with autocast(self.device, torch.float32):
            return self.model.logits(hidden.to(self.model.head().dtype))

    def predict(self, requests: Sequence[DecodeRequest]) -> Iterator[Tensor]:
        """Run one forward pass, and yield the logits of each request's wanted positions."""
        with autocast(self.device, self.dtype):
            hidden = self.hidden(requests)
        return map(self.logits, hidden.split([len(request.wanted) for request in requests]))

    def _masking_rate(self, masked: np.ndarray) -> float:
        """Return the t that a network is told: the masked share of the window's last block."""
        block_size = self.factorization.block_length(len(masked))
        return float(masked[(len(masked) - 1) // block_size * block_size :].mean())

    def _input(self, request: DecodeRequest) -> np.ndarray:
        mask_id = self.model.vocabulary.mask_id
        tokens = np.where(request.masked, mask_id, request.tokens)
        return np.append(mask_id, tokens[:-1]) if isinstance(self.factorization, NextToken) else tokens

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.device)
