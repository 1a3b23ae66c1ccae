"""Lets tokens that are spelt alike learn from each other: " lord", "Lord" and " lords" move together.

It is as if a token's embedding were a sum of its own vector and one for each class of its spelling, as in fastText
(Bojanowski et al., arXiv 1607.04606). A class's moments are the sums of its tokens', so nothing more is stored, and
the model keeps a plain embedding.
"""

from collections.abc import Callable, Hashable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F


def classes_of(text: str) -> tuple[Hashable, ...]:
    word = text.lower().lstrip(" ")
    return text[:1], text[-1:], text[-2:], word, word[:3], len(text)


class SharedSpelling:
    def __init__(self, texts: Sequence[str], tokens: range, held: slice, device: torch.device) -> None:
        """`tokens` are the ids of a matrix's rows, of which this rank has `held`. The first ones have `texts`."""
        numbers: dict[Hashable, int] = {}
        table = []
        for token in tokens:
            text = texts[token] if token < len(texts) else ""
            table.append([numbers.setdefault(each, len(numbers)) for each in enumerate(classes_of(text))])
        classes = np.array(table)[held]  # (tokens, kinds of class)
        sizes = np.bincount(classes.ravel(), minlength=len(numbers))
        self.classes = torch.tensor(classes, device=device)
        # Each class's tokens in a row, since a sum by gathering has a fixed order, and one by scattering has not.
        self.members = torch.tensor(
            classes.argsort(axis=None, kind="stable") // classes.shape[1], device=device
        )
        self.starts = torch.tensor(sizes.cumsum() - sizes, device=device)

    def direction(self, moments: Sequence[Tensor], eps: float, total: Callable[[Tensor], Tensor]) -> Tensor:
        """Return the sum of Adam's directions of each token's classes. `total` adds up over the ranks."""
        mean, square = (
            total(F.embedding_bag(self.members, each, self.starts, mode="sum")) for each in moments
        )
        return F.embedding_bag(self.classes, mean.div_(square.sqrt_().add_(eps)), mode="sum")
