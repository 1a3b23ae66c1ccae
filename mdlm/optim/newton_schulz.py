"""Orthogonalises Muon's updates."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from mdlm.errors import UserError
from mdlm.models.attention import is_on_cpu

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
# Rounding errors in a Gram matrix grow by a squared each step, so it is formed afresh, and never used in bf16.
_GRAM_STEPS = 3
_BATCH_ELEMENTS = 2**27  # bounds the working memory of one batch
_CPU_BATCH_ELEMENTS = 2**22  # a larger batch falls out of the caches
_PANEL = 128  # rows of a symmetric product that a CPU forms at a time


def coefficients_by_step(
    coefficients: str | Coefficients | list[Coefficients], steps: int
) -> list[Coefficients]:
    """Return the (a, b, c) of each Newton-Schulz step, from `optimizer.coefficients`."""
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


def orthogonalise(matrices: list[Tensor], steps: Sequence[Coefficients]) -> list[Tensor]:
    """Push each matrix's singular values towards 1, with one (a, b, c) for each step."""
    wide = [matrix.T if matrix.shape[0] > matrix.shape[1] else matrix for matrix in matrices]
    by_shape = defaultdict(list)
    for index, matrix in enumerate(wide):
        by_shape[matrix.shape].append(index)
    results: dict[int, Tensor] = {}
    for shape, indices in by_shape.items():
        elements = _CPU_BATCH_ELEMENTS if is_on_cpu(wide[0]) else _BATCH_ELEMENTS
        size = max(1, elements // shape.numel())
        for start in range(0, len(indices), size):
            batch = indices[start : start + size]
            orthogonal = _newton_schulz(torch.stack([wide[i] for i in batch]), steps)
            results.update(zip(batch, orthogonal, strict=True))
    return [results[i] if wide[i] is matrix else results[i].T for i, matrix in enumerate(matrices)]


def _newton_schulz(x: Tensor, steps: Sequence[Coefficients]) -> Tensor:
    """Run Newton-Schulz on a batch of matrices that have no more rows than columns."""
    x /= torch.linalg.matrix_norm(x, keepdim=True).clamp_min(1e-7)
    if x.dtype == torch.float32 and x.shape[2] >= 2 * x.shape[1]:
        for start in range(0, len(steps), _GRAM_STEPS):
            x = _through_gram(_symmetric_product(x, x.mT), steps[start : start + _GRAM_STEPS]) @ x
        return x
    for a, b, c in steps:
        x = torch.baddbmm(x, _quadratic(_symmetric_product(x, x.mT), b, c), x, beta=a)
    return x


def _through_gram(gram: Tensor, steps: Sequence[Coefficients]) -> Tensor:
    """Return the square matrix by which these steps multiply x, from x @ x.T alone. That is cheaper if x is wide."""
    (a, b, c), *rest = steps
    factor = _quadratic(gram, b, c)
    factor.diagonal(dim1=1, dim2=2).add_(a)
    if not rest:
        return factor
    # All of these are polynomials in one Gram matrix, so their products are symmetric.
    next_gram = _symmetric_product(_symmetric_product(factor, gram), factor)
    return _symmetric_product(_through_gram(next_gram, rest), factor)


def _quadratic(gram: Tensor, b: float, c: float) -> Tensor:
    """Return b gram + c gram²."""
    if _goes_by_panels(gram):
        return _symmetric_product(gram, gram).mul_(c).add_(gram, alpha=b)
    return torch.baddbmm(gram, gram, gram, beta=b, alpha=c)


def _goes_by_panels(matrices: Tensor) -> bool:
    """On a GPU, the launches would cost more than the arithmetic that is saved."""
    return is_on_cpu(matrices) and matrices.dtype == torch.float32 and matrices.shape[1] > 2 * _PANEL


def _symmetric_product(left: Tensor, right: Tensor) -> Tensor:
    """Return `left @ right`, which is known to be symmetric. A CPU forms the lower triangle, and mirrors it."""
    if not _goes_by_panels(left):
        return left @ right
    size = left.shape[1]
    product = left.new_empty(len(left), size, size)
    for start in range(0, size, _PANEL):
        stop = start + _PANEL
        panel = left[:, start:stop] @ right[:, :, :stop]
        product[:, start:stop, :stop] = panel
        product[:, :start, start:stop] = panel[:, :, :start].mT
    return product
