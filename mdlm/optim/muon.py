"""Muon (Jordan et al. 2024) for the hidden matrices, AdamW for everything else."""

import math
from typing import Any, Literal

import torch
from torch import Tensor

from mdlm.errors import BelowOne, Count, NonNegative, Positive
from mdlm.models import Role
from mdlm.optim.adamw import AdamW
from mdlm.optim.groups import Block
from mdlm.optim.newton_schulz import Coefficients, coefficients_by_step, orthogonalise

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
        spelling_lr_scale: NonNegative = 0.0,
    ) -> None:
        super().__init__(
            params, lr, weight_decay, betas, eps, decay_embedding, spelling_lr_scale, adamw_lr_scale
        )
        self.coefficients = coefficients_by_step(coefficients, ns_steps)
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
