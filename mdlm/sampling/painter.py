"""Draws images by class, whole or in part, with any sampler."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from mdlm.core.pixels import NO_LABEL
from mdlm.errors import UserError
from mdlm.sampling.canvas import Canvas
from mdlm.sampling.network import Network
from mdlm.sampling.pictures import tiled
from mdlm.sampling.sampler import Sampler

DEFAULT_STEPS = 64  # a step a pixel would take 784 passes for a digit


@dataclass(frozen=True)
class Paintings:
    """Both are (n, height, width)."""

    images: np.ndarray  # uint8
    revealed_at: np.ndarray  # the pass, counted from 1, that last revealed each pixel; 0 if it was given


class Painter:
    def __init__(
        self, network: Network, sampler: Sampler | None = None, batch_size: int | None = None
    ) -> None:
        if (format := network.model.vocabulary.image) is None:
            raise UserError("This model was trained on text, so it cannot draw. Name one trained on images.")
        sampler = sampler or Sampler()
        if getattr(sampler.pace, "steps", 0) is None:
            sampler = replace(sampler, pace=replace(sampler.pace, steps=DEFAULT_STEPS))  # type: ignore[type-var]
        sampler.check(network)
        self.network, self.sampler, self.format = network, sampler, format
        self.batch_size = batch_size or network.batch_size

    def paint(
        self,
        labels: Sequence[int | None],
        seed: int = 0,
        given: np.ma.MaskedArray | None = None,
        watch: Callable[[np.ma.MaskedArray], None] | None = None,
    ) -> Paintings:
        """An image for each label, or of any class for None. It depends on the seed and its index alone.

        `given` is (height, width) pixels, of which the masked ones are drawn. After each pass, `watch` is
        shown the images of the batch in the same form.
        """
        canvases = [self._canvas(label, index, given) for index, label in enumerate(labels)]
        self.sampler.check(self.network, canvases)
        revealed_at = np.zeros((len(canvases), self.format.length), np.int32)
        for start in range(0, len(canvases), self.batch_size):
            batch = slice(start, start + self.batch_size)
            self._fill(canvases[batch], seed, revealed_at[batch], watch)
        images = self._pixels(canvases).data
        return Paintings(images, revealed_at[:, 1:].reshape(images.shape))

    def grid(self, count: int, seed: int = 0) -> np.ndarray:
        """One picture, with a column of `count` samples for each class."""
        classes = self.format.classes
        return tiled(self.paint([*range(classes)] * count, seed).images, columns=classes)

    def _canvas(self, label: int | None, index: int, given: np.ma.MaskedArray | None) -> Canvas:
        format = self.format
        if label is not None and not 0 <= label < format.classes:
            raise UserError(
                f"The label {label} is not a class of the model. Choose from 0 to {format.classes - 1}."
            )
        if label is None and self.sampler.guidance:
            raise UserError(
                "sampler.guidance steers towards a label, and there is none. Add labels=, or drop it."
            )
        if given is None:
            given = np.ma.array(np.zeros((format.height, format.width), np.uint8), mask=True)
        if given.shape != (format.height, format.width):
            raise UserError(
                f"The given pixels must have the shape {format.height, format.width}, not {given.shape}."
            )
        (tokens,) = format.encode(given.filled(0)[None], np.array([NO_LABEL if label is None else label]))
        template = np.ma.array(tokens, mask=np.append(False, np.ma.getmaskarray(given))).tolist()
        return Canvas(template, index, condition_length=1)

    def _fill(
        self,
        batch: Sequence[Canvas],
        seed: int,
        revealed_at: np.ndarray,
        watch: Callable[[np.ma.MaskedArray], None] | None,
    ) -> None:
        def note() -> None:
            for canvas, passes in zip(batch, revealed_at, strict=True):
                passes[canvas.masked] = canvas.passes + 1

        note()
        watchers = [note, lambda: watch(self._pixels(batch))] if watch else [note]
        self.sampler.fill(self.network, batch, seed, watchers)

    def _pixels(self, canvases: Sequence[Canvas]) -> np.ma.MaskedArray:
        tokens, masked = np.stack([c.tokens for c in canvases]), np.stack([c.masked for c in canvases])
        return np.ma.array(self.format.decode(tokens), mask=masked[:, 1:])
