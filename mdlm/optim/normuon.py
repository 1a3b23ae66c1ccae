"""NorMuon (arXiv 2510.05491): Muon, with the update evened out over a matrix's neurons."""

from typing import Any

import torch
from torch import Tensor

from mdlm.optim.groups import Block
from mdlm.optim.muon import MuonAdamW

_DECAY, _FLOOR = 0.9, 1e-10


class NorMuonAdamW(MuonAdamW):
    """Keeps a running mean square for each row of a tall or square matrix, and each column of a wide one.

    Every rank keeps all of those few numbers, so they are the same on any layout.
    """

    def refine(
        self, group: dict[str, Any], parameters: list[Tensor], directions: list[Tensor], skipped: Tensor
    ) -> None:
        matrices, parts = group["matrices"], dict(zip(group["params"], group["parts"], strict=True))
        pieces = [
            _Piece(direction[block.held], block, (rows, parameter.shape[1]))
            for parameter, direction in zip(parameters, directions, strict=True)
            for rows, block in zip(
                parts[parameter], matrices.blocks(parameter, parts[parameter]), strict=True
            )
        ]
        squares = [piece.mean_squares() for piece in pieces]
        squares = list(matrices.total(torch.cat(squares)).split([len(square) for square in squares]))
        means = []
        for parameter in parameters:
            sizes = [max(rows, parameter.shape[1]) for rows in parts[parameter]]
            if "mean_square" not in self.state[parameter]:
                self.state[parameter]["mean_square"] = squares[0].new_zeros(sum(sizes))
            means += self.state[parameter]["mean_square"].split(sizes)
        for piece, square, mean in zip(pieces, squares, means, strict=True):
            mean.lerp_(torch.where(skipped, mean, square), 1 - _DECAY)
            factors = mean.clamp_min(_FLOOR).rsqrt()
            same_norm = (square.sum() / (square * factors.square()).sum().clamp_min(_FLOOR)).sqrt()
            piece.scale(factors * same_norm)


class _Piece:
    """This rank's block of the update to a matrix of `shape`."""

    def __init__(self, values: Tensor, block: Block, shape: tuple[int, int]) -> None:
        self.values, self.shape, self.by_row = values, shape, shape[0] >= shape[1]
        self.neurons = block.rows if self.by_row else block.columns

    def mean_squares(self) -> Tensor:
        """This rank's term of a sum over ranks."""
        squares = self.values.float().square()
        means = squares.new_zeros(max(self.shape))
        means[self.neurons] = squares.sum(1 if self.by_row else 0) / min(self.shape)
        return means

    def scale(self, factors: Tensor) -> None:
        self.values.mul_(factors[self.neurons, None] if self.by_row else factors[self.neurons])
