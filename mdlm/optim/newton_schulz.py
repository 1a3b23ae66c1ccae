"""Approximate orthogonalisation, batched over matrices of one shape."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from mdlm.errors import UserError

Coefficients = tuple[float, float, float]

_JORDAN = (3.4445, -4.7750, 2.0315)
# Fitted for exactly five steps (arXiv 2505.16932), on a matrix of norm 1 / _MARGIN.
_POLAR_EXPRESS = [
    (8.156554524902461, -22.48329292557795, 15.878769915207462),
    (4.042929935166739, -2.808917465908714, 0.5000178451051316),
    (3.8916678022926607, -2.772484153217685, 0.5060648178503393),
    (3.285753657755655, -2.3681294933425376, 0.46449024233003106),
    (2.3465413258596377, -1.7097828382687081, 0.42323551169305323),
]
_MARGIN = 1.02
# Rounding errors in a Gram matrix grow by a squared each round, so it is formed afresh, and never used in bf16.
_GRAM_ROUNDS = 3
_BATCH_ELEMENTS = 2**27  # bounds the working memory of one batch


def rounds_of(coefficients: str | Coefficients | list[Coefficients], steps: int) -> list[Coefficients]:
    """The (a, b, c) of each step, from `optimizer.coefficients`."""
    if coefficients == "polar_express":
        (a, b, c), *rest = _POLAR_EXPRESS
        coefficients = [(a / _MARGIN, b / _MARGIN**3, c / _MARGIN**5), *rest]
    if not isinstance(coefficients, list):
        return [_JORDAN if isinstance(coefficients, str) else coefficients] * steps
    if len(coefficients) != steps:
        raise UserError(
            f"optimizer.coefficients has {len(coefficients)} triples for optimizer.ns_steps={steps}. "
            f"Set optimizer.ns_steps={len(coefficients)}, or give one [a, b, c] for all steps."
        )
    return coefficients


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
    if x.dtype == torch.float32 and x.shape[2] >= 2 * x.shape[1]:
        for start in range(0, len(rounds), _GRAM_ROUNDS):
            x = _through_gram(x @ x.mT, rounds[start : start + _GRAM_ROUNDS]) @ x
        return x
    for a, b, c in rounds:
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def _through_gram(gram: Tensor, rounds: Sequence[Coefficients]) -> Tensor:
    """The square matrix by which these rounds multiply x, from x @ x.T alone: cheaper if x is wide."""
    (a, b, c), *rest = rounds
    factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
    factor.diagonal(dim1=1, dim2=2).add_(a)
    return _through_gram(factor @ gram @ factor, rest) @ factor if rest else factor
