"""What an optimiser is built from: torch's parameter groups, one for each role."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from mdlm.models import Denoiser, Role

# Takes whole matrices, and returns one of the same shape for each.
Transform = Callable[[list[Tensor]], list[Tensor]]


class WholeMatrices:
    """How an optimiser reaches the values of its parameters, when this process holds them whole.

    `parallel/` has the sharded counterpart, so an optimiser need not know about ranks.
    """

    def __init__(self, dtype: torch.dtype = torch.float32) -> None:
        self.dtype = dtype  # of matrix products

    def local(self, tensor: Tensor) -> Tensor:
        """The part of a parameter, gradient or state that this process holds."""
        return tensor

    def held(self, parameter: Tensor) -> range:
        """Which of its rows that part is."""
        return range(len(parameter))

    def total(self, tensor: Tensor) -> Tensor:
        """The sum over the processes that share one copy of the model."""
        return tensor

    def transform(
        self, function: Transform, parameters: list[Tensor], updates: list[Tensor], parts: list[Sequence[int]]
    ) -> list[Tensor]:
        """Apply `function` to every whole part of every fused matrix. `updates` and the result are local."""
        pieces = [
            update.to(self.dtype).split(list(rows)) for update, rows in zip(updates, parts, strict=True)
        ]
        results = iter(function([piece for fused in pieces for piece in fused]))
        return [torch.cat([next(results) for _ in fused]) for fused in pieces]


def parameter_groups(model: Denoiser, matrices: WholeMatrices) -> list[dict[str, Any]]:
    """Every trained parameter, in exactly one group. Gains and biases are not decayed."""
    specs, groups = model.specs(), []
    for role in Role:
        named = [
            (name, p) for name, p in model.named_parameters() if specs[name].role is role and p.requires_grad
        ]
        group = {"params": named, "role": role, "matrices": matrices}
        group["parts"] = [specs[name].parts for name, _ in named]
        if role is Role.VECTOR:
            group["weight_decay"] = 0.0
        if named:
            groups.append(group)
    return groups
