"""What an optimiser is built from: torch's parameter groups, one for each role."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mdlm.models import Denoiser, Role

# Takes whole matrices, and returns one of the same shape for each.
Transform = Callable[[list[Tensor]], list[Tensor]]


class Block(NamedTuple):
    """`local(parameter)[held]` is `matrix[rows, columns]`."""

    held: slice
    rows: slice
    columns: slice


class WholeMatrices:
    """How an optimiser reaches the values of its parameters, when this process holds them whole.

    `parallel/` has the sharded counterpart, so an optimiser need not know about ranks.
    """

    def __init__(self, dtype: torch.dtype = torch.float32) -> None:
        self.dtype = dtype  # of matrix products

    def local(self, tensor: Tensor) -> Tensor:
        """Return the shard of a parameter, gradient or state that this process holds."""
        return tensor

    def blocks(self, parameter: Tensor, parts: Sequence[int]) -> Sequence[Block]:
        """Return where that shard lies in each of the matrices that are fused into the parameter."""
        edges = itertools.pairwise(itertools.accumulate(parts, initial=0))
        return [Block(slice(start, stop), slice(None), slice(None)) for start, stop in edges]

    def total(self, tensor: Tensor) -> Tensor:
        """Return the sum over the processes that share one copy of the model."""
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


def parameter_groups(
    model: Denoiser,
    matrices: WholeMatrices,
    weights: Mapping[str, Tensor] | None = None,
    token_texts: Callable[[], Sequence[str]] = list,
) -> list[dict[str, Any]]:
    """Put every trained parameter into the group of its role. Gains and biases are not decayed.

    `weights` are those that this rank holds of `model`. All ranks have the same groups, so one may be empty.
    """
    specs = model.specs()
    weights = dict(model.named_parameters()) if weights is None else weights
    groups = []
    for role in Role:
        trained = [
            name for name, p in model.named_parameters() if specs[name].role is role and p.requires_grad
        ]
        if not trained:
            continue
        names = [name for name in trained if name in weights]
        group: dict[str, Any] = {
            "params": [weights[name] for name in names],
            "param_names": names,
            "role": role,
            "matrices": matrices,
            "parts": [specs[name].parts for name in names],
        }
        if role is Role.VECTOR:
            group["weight_decay"] = 0.0
        for name in names:
            if model.get_parameter(name) is model.head():
                group.update(head=weights[name], token_texts=token_texts)
        groups.append(group)
    return groups
