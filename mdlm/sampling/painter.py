"""Draws images by class, whole or in part, with any sampler."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.ma import MaskedArray

from mdlm.core.pixels import NO_LABEL
from mdlm.errors import UserError
from mdlm.sampling.canvas import Canvas
from mdlm.sampling.network import TOKENS_A_PASS, Network
from mdlm.sampling.pictures import tiled
from mdlm.sampling.sampler import Sampler

DEFAULT_STEPS = 64  # a step a pixel would take 784 forward passes for a digit


@dataclass(frozen=True)
class Paintings:
    images: np.ndarray  # (n, height, width) uint8
    revealed_at: np.ndarray  # the forward pass, counted from 1, that last revealed each pixel; 0 if given


class Painter:
    def __init__(
        self, network: Network, sampler: Sampler | None = None, batch_size: int | None = None
    ) -> None:
        if network.model.vocabulary.image is None:
            raise UserError("This model was trained on text, so it cannot draw. Name one trained on images.")
        sampler = sampler or Sampler()
        if getattr(sampler.pace, "steps", 0) is None:
            sampler = replace(sampler, pace=replace(sampler.pace, steps=DEFAULT_STEPS))  # type: ignore[type-var]
        sampler.check(network)
        self.network = network
        self.sampler = sampler
        self.format = network.model.vocabulary.image
        self.batch_size = batch_size or max(1, TOKENS_A_PASS // network.context)

    def paint(
        self,
        labels: Sequence[int | None],
        seed: int = 0,
        given: MaskedArray | None = None,
        watch: Callable[[MaskedArray], None] | None = None,
    ) -> Paintings:
        """Draw an image for each label, or of any class for None. It depends on the seed and its index alone.

        `given` is (height, width) pixels, of which the masked ones are drawn. After each forward pass, `watch`
        is shown the images of the batch in the same form.
        """
        shape = (self.format.height, self.format.width)
        if given is None:
            given = np.ma.array(np.zeros(shape, np.uint8), mask=True)
        if given.shape != shape:
            raise UserError(f"The given pixels must have the shape {shape}, not {given.shape}.")
        canvases = [self._canvas(label, index, given) for index, label in enumerate(labels)]
        for start in range(0, len(canvases), self.batch_size):
            self._fill(canvases[start : start + self.batch_size], seed, watch)
        revealed_at = np.stack([canvas.revealed_at[1:].reshape(shape) for canvas in canvases])
        return Paintings(self._pixels(canvases).data, revealed_at)

    def grid(self, count: int, seed: int = 0) -> np.ndarray:
        """Return one picture, with a column of `count` samples for each class."""
        classes = self.format.classes
        return tiled(self.paint([*range(classes)] * count, seed).images, columns=classes)

    def _canvas(self, label: int | None, index: int, given: MaskedArray) -> Canvas:
        last = self.format.classes - 1
        if label is not None and not 0 <= label <= last:
            raise UserError(f"The label {label} is not a class of the model. Choose from 0 to {last}.")
        if label is None and self.sampler.guidance:
            raise UserError("sampler.guidance steers towards a label. Add labels=, or drop it.")
        labels = np.array([NO_LABEL if label is None else label])
        (tokens,) = self.format.encode(given.filled(0)[None], labels)
        template = np.ma.array(tokens, mask=np.append(False, np.ma.getmaskarray(given))).tolist()
        return Canvas(template, index, condition_length=1)

    def _fill(self, batch: Sequence[Canvas], seed: int, watch: Callable[[MaskedArray], None] | None) -> None:
        self.sampler.fill(self.network, batch, seed, [lambda: watch(self._pixels(batch))] if watch else [])

    def _pixels(self, canvases: Sequence[Canvas]) -> MaskedArray:
        pixels = self.format.decode(np.stack([canvas.tokens for canvas in canvases]))
        return np.ma.array(pixels, mask=np.stack([canvas.masked[1:] for canvas in canvases]))
