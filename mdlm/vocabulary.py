"""Which ids are tokens, and which one is the mask."""

from dataclasses import dataclass, field

from mdlm.core.pixels import ImageFormat


@dataclass(frozen=True)
class Vocabulary:
    """Data holds ids below `size`. The mask is one past them, or an id among them that a corpus names.

    The mask is an input and never an output: it has an embedding row and no logit.
    """

    size: int
    mask_id: int
    image: ImageFormat | None = field(default=None, repr=False)  # the repr is part of stored fingerprints

    @staticmethod
    def of_images(image: ImageFormat) -> "Vocabulary":
        return Vocabulary(image.bins, image.bins, image)

    @property
    def mask_is_token(self) -> bool:
        return self.mask_id < self.size

    @property
    def inputs(self) -> int:
        """The number of rows in the embedding."""
        return max(self.size, self.mask_id + 1) + (self.image.classes if self.image else 0)

    @property
    def outputs(self) -> int:
        """The number of classes in the softmax."""
        return self.size - self.mask_is_token
