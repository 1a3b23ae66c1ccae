"""A denoiser as samplers use it: rows of unequal length, fed the way that their objective trained it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from mdlm.diffusion import Blocks, Factorization, NextToken, WholeRow
from mdlm.errors import UserError
from mdlm.loss.scorer import autocast
from mdlm.models import Denoiser
from mdlm.sampling.caches import KeyValues
from mdlm.sampling.spans import Span, block_causal_spans, whole_row_spans

TOKENS_A_PASS = 8192


@dataclass(frozen=True)
class DecodeRequest:
    """One row's part in a forward pass. Positions count from the start of its window."""

    row: int  # in the cache
    tokens: np.ndarray  # the whole window
    masked: np.ndarray
    run: range  # the positions to run; the others' keys and values are in the cache
    wanted: np.ndarray  # the positions whose hidden states are needed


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
    def batch_size(self) -> int:
        """Rows a pass, where the caller names no number."""
        return max(1, TOKENS_A_PASS // self.context)

    @property
    def sees_ahead(self) -> bool:
        if not isinstance(self.factorization, WholeRow | Blocks | NextToken):
            raise UserError(
                f"The samplers cannot feed a model trained with {type(self.factorization).__name__}. "
                "Derive that class from WholeRow, Blocks or NextToken."
            )
        return isinstance(self.factorization, WholeRow)

    def spans(self, masked: np.ndarray, size: int | None) -> Iterator[Span]:
        if self.sees_ahead:
            return whole_row_spans(masked, self.context, size)
        spans = block_causal_spans(masked, self.context, size, self.factorization.block_length(self.context))
        return spans if self.model.cacheable else (replace(span, block=span.window) for span in spans)

    def hidden(self, feeds: Sequence[DecodeRequest], caches: Sequence[KeyValues] | None = None) -> Tensor:
        """One forward pass. (n, dim): the wanted positions of all feeds, in order."""
        if getattr(self.model, "shift", False):  # a token is read from the output before it
            feeds = [replace(feed, run=range(max(feed.run.start - 1, 0), feed.run.stop)) for feed in feeds]
        width, keys = max(len(feed.run) for feed in feeds), max(len(feed.tokens) for feed in feeds)
        tokens, positions = np.zeros((len(feeds), width), np.int64), np.full((len(feeds), width), -1)
        for row, feed in enumerate(feeds):
            tokens[row, : len(feed.run)] = self._input(feed)[feed.run.start : feed.run.stop]
            positions[row, : len(feed.run)] = np.arange(feed.run.start, feed.run.stop)
        wanted = np.concatenate([row * width + f.wanted - f.run.start for row, f in enumerate(feeds)])

        # A query sees the keys up to the end of its block, and none of the padding after its row.
        block = self.factorization.block_length(self.context)
        lengths = np.array([len(feed.tokens) for feed in feeds])[:, None]
        ends = lengths if self.sees_ahead else np.minimum(lengths, (positions.clip(0) // block + 1) * block)
        mask = None
        if ends.min() < keys:
            mask = torch.arange(keys, device=self.device) < self._tensor(ends)[:, None, :, None]

        rows, slots = self._tensor(np.array([feed.row for feed in feeds])), self._tensor(positions)
        aimed = caches and [cache.at(rows, slots, keys) for cache in caches]
        time = {"time": np.array([self.time(feed.masked) for feed in feeds])} if self.model.reads_time else {}
        hidden = self.model(self._tensor(tokens), slots.clamp(min=0), mask, aimed, **time)
        return hidden.flatten(0, 1)[self._tensor(wanted)]

    def time(self, masked: np.ndarray) -> float:
        """What a network that reads t is told: the masked share of the window's last block."""
        block = self.factorization.block_length(len(masked))
        return float(masked[(len(masked) - 1) // block * block :].mean())

    def logits(self, hidden: Tensor) -> Tensor:
        """In the head's own precision. Autocast would round them, and copy the whole head at each step."""
        with autocast(self.device, torch.float32):
            return self.model.logits(hidden.to(self.model.head().dtype))

    def _input(self, feed: DecodeRequest) -> np.ndarray:
        mask_id = self.model.vocabulary.mask_id
        tokens = np.where(feed.masked, mask_id, feed.tokens)
        return np.append(mask_id, tokens[:-1]) if isinstance(self.factorization, NextToken) else tokens

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.device)
