"""NorMuon (arXiv 2510.05491): Muon, with the update evened out over a matrix's neurons."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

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
            piece
            for parameter, direction in zip(parameters, directions, strict=True)
            for piece in _pieces(direction, matrices.held(parameter), parts[parameter])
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
    """This rank's rows of one matrix's update. `held` says which of its `rows` they are."""

    def __init__(self, values: Tensor, held: slice, rows: int) -> None:
        self.values, self.held, self.rows = values, held, rows
        self.by_row = rows >= values.shape[1]

    def mean_squares(self) -> Tensor:
        """This rank's term of a sum over ranks."""
        squares = self.values.float().square()
        if not self.by_row:
            return squares.sum(0) / self.rows
        means = squares.new_zeros(self.rows)
        means[self.held] = squares.mean(1)
        return means

    def scale(self, factors: Tensor) -> None:
        self.values.mul_(factors[self.held, None] if self.by_row else factors)


def _pieces(direction: Tensor, held: range, parts: Sequence[int]) -> Iterator[_Piece]:
    for start, stop in itertools.pairwise(itertools.accumulate(parts, initial=0)):
        first, last = (min(max(edge, start), stop) for edge in (held.start, held.stop))
        values = direction[max(first - held.start, 0) :][: last - first]
        yield _Piece(values, slice(first - start, last - start), stop - start)
