"""Muon (Jordan et al. 2024) for the hidden matrices, AdamW for everything else."""

import math
from typing import Any, Literal

import torch
from torch import Tensor

from mdlm.errors import BelowOne, Count, NonNegative, Positive
from mdlm.models import Role
from mdlm.optim.adamw import AdamW
from mdlm.optim.newton_schulz import Coefficients, orthogonalise, rounds_of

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
        self.rounds, self.scaling = rounds_of(coefficients, ns_steps), SCALINGS[scaling]
        self.momentum, self.nesterov, self.cautious = momentum, nesterov, cautious

    def update(self, group: dict[str, Any]) -> None:
        if group["role"] is not Role.HIDDEN:
            super().update(group)
            return
        matrices = group["matrices"]
        used = [index for index, parameter in enumerate(group["params"]) if parameter.grad is not None]
        parameters, parts = ([group[key][index] for index in used] for key in ("params", "parts"))
        skip = self.found_inf if self.found_inf is not None else torch.zeros((), device=parameters[0].device)
        skipped, lr = skip.bool(), group["lr"] * (1 - skip)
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
        """For a variant to change this rank's part of the orthogonalised updates, in place."""

    def _directions(self, updates: list[Tensor]) -> list[Tensor]:
        return [x.mul_(self.scaling(*x.shape)) for x in orthogonalise(updates, self.rounds)]
