"""Approximate orthogonalisation, batched over matrices of one shape."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

Coefficients = tuple[float, float, float]

_BATCH_ELEMENTS = 2**27  # bounds the working memory of one batch


def orthogonalise(matrices: list[Tensor], rounds: Sequence[Coefficients]) -> list[Tensor]:
    """Push each matrix's singular values towards 1, with one (a, b, c) for each round."""
    wide = [matrix.T if matrix.shape[0] > matrix.shape[1] else matrix for matrix in matrices]
    by_shape = defaultdict(list)
    for index, matrix in enumerate(wide):
        by_shape[matrix.shape].append(index)
    results: dict[int, Tensor] = {}
    for shape, indices in by_shape.items():
        size = max(1, _BATCH_ELEMENTS // shape.numel())
        for start in range(0, len(indices), size):
            batch = indices[start : start + size]
            results.update(zip(batch, _iterate(torch.stack([wide[i] for i in batch]), rounds), strict=True))
    return [results[i] if wide[i] is matrix else results[i].T for i, matrix in enumerate(matrices)]


def _iterate(x: Tensor, rounds: Sequence[Coefficients]) -> Tensor:
    """x: (batch, rows, columns) with rows <= columns."""
    x /= torch.linalg.matrix_norm(x, keepdim=True).clamp_min(1e-7)
    for a, b, c in rounds:
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x
