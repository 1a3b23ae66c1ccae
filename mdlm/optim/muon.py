"""Muon (Jordan et al. 2024) for the hidden matrices, AdamW for everything else."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from mdlm.errors import BelowOne, Count, NonNegative, Positive, UserError
from mdlm.models import Role
from mdlm.optim.adamw import AdamW
from mdlm.optim.groups import Block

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
_NORMUON_DECAY = 0.9
_NORMUON_FLOOR = 1e-10
# The size of the update to a matrix of (outputs, inputs).
SCALINGS = {
    # An update of RMS 0.2, like AdamW's, so that both take the same lr (Moonlight, arXiv 2502.16982).
    "match_adamw": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
    "original": lambda rows, columns: math.sqrt(max(1, rows / columns)),
    "spectral": lambda rows, columns: math.sqrt(rows / columns),
}


class MuonAdamW(AdamW):
    def __init__(
        self,
        params: list[dict[str, Any]],
        lr: NonNegative,
        weight_decay: NonNegative = 0.0,
        betas: tuple[BelowOne, BelowOne] = (0.9, 0.95),
        eps: Positive = 1e-8,
        momentum: BelowOne = 0.95,
        nesterov: bool = True,
        ns_steps: Count = 5,
        coefficients: Literal["jordan", "polar_express"] | Coefficients | list[Coefficients] = "jordan",
        scaling: Literal["match_adamw", "original", "spectral"] = "match_adamw",
        cautious: bool = False,
        decay_embedding: bool = True,
        adamw_lr_scale: Positive = 1.0,
    ) -> None:
        super().__init__(params, lr, weight_decay, betas, eps, decay_embedding)
        for group in self.param_groups:
            if group["role"] is not Role.HIDDEN:
                group["lr"] *= adamw_lr_scale
        self.coefficients = _coefficients_by_step(coefficients, ns_steps)
        self.scaling = SCALINGS[scaling]
        self.momentum = momentum
        self.nesterov = nesterov
        self.cautious = cautious

    def update(self, group: dict[str, Any]) -> None:
        if group["role"] is not Role.HIDDEN:
            super().update(group)
            return
        matrices = group["matrices"]
        used = [index for index, parameter in enumerate(group["params"]) if parameter.grad is not None]
        parameters = [group["params"][index] for index in used]
        parts = [group["parts"][index] for index in used]
        skip = self.found_inf if self.found_inf is not None else torch.zeros((), device=parameters[0].device)
        skipped = skip.bool()
        lr = group["lr"] * (1 - skip)
        updates = []
        for parameter in parameters:
            if not self.state[parameter]:
                self.state[parameter] = {"momentum": torch.zeros_like(parameter)}
            momentum = matrices.local(self.state[parameter]["momentum"])
            # On a skipped step the momentum stands in for the gradient, and so stays as it is.
            gradient = torch.where(skipped, momentum, matrices.local(parameter.grad))
            momentum.lerp_(gradient, 1 - self.momentum)
            update = gradient.lerp_(momentum, self.momentum) if self.nesterov else momentum
            updates.append(update.to(matrices.dtype))
        directions = matrices.transform(self._directions, parameters, updates, parts)
        self.refine(group, parameters, directions, skipped)
        decay = 1 - lr * group["weight_decay"]
        for weight, direction in zip(map(matrices.local, parameters), directions, strict=True):
            # Cautious decay (arXiv 2510.12402) spares the entries that the update is growing.
            weight.mul_(torch.where(direction * weight >= 0, decay, 1) if self.cautious else decay)
            weight.addcmul_(direction, lr, value=-1)

    def refine(
        self, group: dict[str, Any], parameters: list[Tensor], directions: list[Tensor], skipped: Tensor
    ) -> None:
        """Let a variant change this rank's shard of the orthogonalised updates, in place."""

    def _directions(self, updates: list[Tensor]) -> list[Tensor]:
        return [x.mul_(self.scaling(*x.shape)) for x in orthogonalise(updates, self.coefficients)]


class NorMuonAdamW(MuonAdamW):
    """NorMuon (arXiv 2510.05491): Muon, with the update evened out over a matrix's neurons.

    It keeps a running mean square for each row of a tall or square matrix, and each column of a wide one. Every rank
    keeps all of those few numbers, so they are the same on any layout.
    """

    def refine(
        self, group: dict[str, Any], parameters: list[Tensor], directions: list[Tensor], skipped: Tensor
    ) -> None:
        matrices = group["matrices"]
        parts = dict(zip(group["params"], group["parts"], strict=True))
        pieces = []
        for parameter, direction in zip(parameters, directions, strict=True):
            blocks = matrices.blocks(parameter, parts[parameter])
            for rows, block in zip(parts[parameter], blocks, strict=True):
                pieces.append(_Piece(direction[block.held], block, (rows, parameter.shape[1])))
        squares = [piece.mean_squares() for piece in pieces]
        squares = list(matrices.total(torch.cat(squares)).split([len(square) for square in squares]))
        means = []
        for parameter in parameters:
            sizes = [max(rows, parameter.shape[1]) for rows in parts[parameter]]
            if "mean_square" not in self.state[parameter]:
                self.state[parameter]["mean_square"] = squares[0].new_zeros(sum(sizes))
            means += self.state[parameter]["mean_square"].split(sizes)
        for piece, square, mean in zip(pieces, squares, means, strict=True):
            mean.lerp_(torch.where(skipped, mean, square), 1 - _NORMUON_DECAY)
            factors = mean.clamp_min(_NORMUON_FLOOR).rsqrt()
            same_norm = (square.sum() / (square * factors.square()).sum().clamp_min(_NORMUON_FLOOR)).sqrt()
            piece.scale(factors * same_norm)


class _Piece:
    """This rank's block of the update to a matrix of `shape`."""

    def __init__(self, values: Tensor, block: Block, shape: tuple[int, int]) -> None:
        self.values = values
        self.shape = shape
        self.by_row = shape[0] >= shape[1]
        self.neurons = block.rows if self.by_row else block.columns

    def mean_squares(self) -> Tensor:
        """Return this rank's term of each neuron's mean square, to be summed over the ranks."""
        squares = self.values.float().square()
        means = squares.new_zeros(max(self.shape))
        means[self.neurons] = squares.sum(1 if self.by_row else 0) / min(self.shape)
        return means

    def scale(self, factors: Tensor) -> None:
        self.values.mul_(factors[self.neurons, None] if self.by_row else factors[self.neurons])


def _coefficients_by_step(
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
        size = max(1, _BATCH_ELEMENTS // shape.numel())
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
            x = _through_gram(x @ x.mT, steps[start : start + _GRAM_STEPS]) @ x
        return x
    for a, b, c in steps:
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def _through_gram(gram: Tensor, steps: Sequence[Coefficients]) -> Tensor:
    """Return the square matrix by which these steps multiply x, from x @ x.T alone. That is cheaper if x is wide."""
    (a, b, c), *rest = steps
    factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
    factor.diagonal(dim1=1, dim2=2).add_(a)
    return _through_gram(factor @ gram @ factor, rest) @ factor if rest else factor
