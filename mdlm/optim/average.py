"""An exponential moving average of the weights."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor


class WeightAverage:
    def __init__(self, weights: Mapping[str, Tensor], decay: float) -> None:
        """`weights` are the plain values that this rank holds."""
        self.weights = weights
        self.decay = decay
        self.averages = {name: weight.detach().clone() for name, weight in weights.items()}

    @torch.no_grad()
    def update(self, step: int) -> None:
        # Corrected as Adam's moments are, so that the initial weights have no share in the average.
        fraction = (1 - self.decay) / (1 - self.decay**step)
        torch._foreach_lerp_(list(self.averages.values()), list(self.weights.values()), fraction)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Put the average into the model, and the weights back afterwards."""
        self._swap()
        yield
        self._swap()

    @torch.no_grad()
    def _swap(self) -> None:
        for name, weight in self.weights.items():
            kept = weight.clone()
            weight.copy_(self.averages[name])
            self.averages[name].copy_(kept)
