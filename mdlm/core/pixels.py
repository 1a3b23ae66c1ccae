"""How a labelled greyscale image is a sequence of tokens."""

from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from pydantic import Field

MOST_PIXELS = 128 * 128
MOST_CLASSES = 10_000
NO_LABEL = -1

Bins = Annotated[int, Field(ge=2, le=256)]
Classes = Annotated[int, Field(gt=0, le=MOST_CLASSES)]
Side = Annotated[int, Field(gt=0, le=MOST_PIXELS)]


@dataclass(frozen=True)
class ImageFormat:
    """A sequence is the label, then the pixels line by line.

    Ids below `bins` are shades, `bins` is the mask, and the labels follow it. So the null label, NO_LABEL, is
    the mask itself, and guidance hides a label as it hides a prompt. Labels are inputs, and have no logits.
    """

    height: Side
    width: Side
    bins: Bins
    classes: Classes

    def __str__(self) -> str:
        return f"{self.height} × {self.width} pixels in {self.bins} bins, with {self.classes} classes"

    @property
    def length(self) -> int:
        return 1 + self.height * self.width

    def label_id(self, label: Any) -> Any:
        return self.bins + 1 + label

    def encode(self, images: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Turn (n, height, width) pixels from 0 to 255 and (n,) labels into (n, length) tokens."""
        shades = images.reshape(len(images), self.length - 1).astype(np.int64) * self.bins // 256
        return np.column_stack([self.label_id(labels.astype(np.int64)), shades])

    def decode(self, tokens: np.ndarray) -> np.ndarray:
        """Turn (n, length) tokens into (n, height, width) pixels, each at the centre of its bin."""
        centres = np.rint((tokens[:, 1:] + 0.5) * 256 / self.bins - 0.5)
        return centres.astype(np.uint8).reshape(-1, self.height, self.width)
