"""What a step recomputes, and the store for the keys and values that it does not."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from torch import Tensor

from mdlm.sampling.spans import Span


class Caching(ABC):
    @abstractmethod
    def recomputed(self, span: Span) -> range:
        """The positions to run again on each step but a span's first, which brings all up to date."""


@dataclass(frozen=True)
class NoCache(Caching):
    def recomputed(self, span: Span) -> range:
        return span.window


@dataclass(frozen=True)
class ExactCache(Caching):
    """Keeps all that cannot change: earlier blocks or tokens, and nothing under full attention."""

    def recomputed(self, span: Span) -> range:
        return span.block


@dataclass(frozen=True)
class PrefixCache(Caching):
    """Keeps all before the span (Fast-dLLM, arXiv 2505.22618). Under full attention it is approximate."""

    def recomputed(self, span: Span) -> range:
        return range(span.decoded.start, span.window.stop)


@dataclass(frozen=True)
class DualCache(Caching):
    """Keeps all after the span too (Fast-dLLM)."""

    def recomputed(self, span: Span) -> range:
        return span.decoded


class KeyValues:
    """One layer's keys and values for a batch, with a slot for each position of each row's window."""

    def __init__(self, rows: int, slots: int) -> None:
        self.rows, self.slots = rows, slots
        self.stores: list[Tensor] = []

    def at(self, rows: Tensor, slots: Tensor, width: int) -> "KeyValues":
        """Aim the next update: (B,) rising rows, (B, L) slots or -1 for padding, and the keys to read."""
        self.target = rows, slots, width
        return self

    def update(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        rows, slots, width = self.target
        if not self.stores:  # one spare slot at the end takes the padding
            self.stores = [
                x.new_zeros(self.rows, x.shape[1], self.slots + 1, x.shape[3]) for x in (keys, values)
            ]
        for store, new in zip(self.stores, (keys, values), strict=True):
            store[rows[:, None], :, slots] = new.transpose(1, 2)
        read = slice(None) if len(rows) == self.rows else rows  # a slice is a view; an index would copy
        return self.stores[0][read, :, :width], self.stores[1][read, :, :width]
