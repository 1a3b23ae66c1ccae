"""Class-conditional images: one a row, behind its label."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mdlm.core.pixels import NO_LABEL, ImageFormat
from mdlm.core.rng import generator
from mdlm.data.source import Shuffled, Source
from mdlm.errors import UserError
from mdlm.rows import Rows


@dataclass(eq=False)
class ImageSource(Source):
    """The label is given, as a prompt is. Only training drops it, so validation bounds p(image | label)."""

    format: ImageFormat
    images: np.ndarray  # (n, height, width) uint8
    labels: np.ndarray  # (n,)
    label_dropout: float = 0.0

    def __post_init__(self) -> None:
        self.tokens = self.images.size

    def count(self, seq_len: int) -> int:
        return len(self.images)

    def ordered(self, indices: np.ndarray, seq_len: int) -> Rows:
        tokens = self.format.encode(self.images[indices], self.labels[indices])
        loss_mask = np.ones(tokens.shape, bool)
        loss_mask[:, 0] = False
        return Rows(tokens, loss_mask)

    def shuffled(self, name: str, seed: int, lengths: Sequence[int]) -> Shuffled:
        if wrong := set(lengths) - {self.format.length}:
            raise UserError(
                f"An image and its label make a row of {self.format.length:,} tokens, not {min(wrong):,}. "
                "Set trainer.seq_len=null, with a curriculum that keeps the length."
            )
        return _DroppingLabels(self, name, seed, len(self.images))


class _DroppingLabels(Shuffled):
    """Whether a row loses its label depends on its place in the endless order, so it changes each epoch."""

    source: ImageSource

    def rows(self, cursor: int, offsets: Sequence[int], seq_len: int) -> Rows:
        rows, source = super().rows(cursor, offsets, seq_len), self.source
        chances = np.array([generator(self.seed, "label dropout", cursor + at).random() for at in offsets])
        rows.tokens[chances < source.label_dropout, 0] = source.format.label_id(NO_LABEL)
        return rows
