"""Muon (Jordan et al. 2024) for the hidden matrices, AdamW for everything else."""

import math
from typing import Any, Literal

import torch
from torch import Tensor

from mdlm.errors import BelowOne, Count, NonNegative, Positive, UserError
from mdlm.models import Role
from mdlm.optim.adamw import AdamW
from mdlm.optim.newton_schulz import Coefficients, orthogonalise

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
        coefficients: Coefficients | list[Coefficients] = (3.4445, -4.7750, 2.0315),
        scaling: Literal["match_adamw", "original", "spectral"] = "match_adamw",
    ) -> None:
        super().__init__(params, lr, weight_decay, betas, eps)
        self.rounds = coefficients if isinstance(coefficients, list) else [coefficients] * ns_steps
        if len(self.rounds) != ns_steps:
            raise UserError(
                f"optimizer.coefficients has {len(self.rounds)} triples for optimizer.ns_steps={ns_steps}. "
                "Give one [a, b, c] for all steps, or one for each."
            )
        self.momentum, self.nesterov, self.scaling = momentum, nesterov, SCALINGS[scaling]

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
        decay = 1 - lr * group["weight_decay"]
        for parameter, direction in zip(parameters, directions, strict=True):
            matrices.local(parameter).mul_(decay).addcmul_(direction, lr, value=-1)

    def _directions(self, updates: list[Tensor]) -> list[Tensor]:
        return [x.mul_(self.scaling(*x.shape)) for x in orthogonalise(updates, self.rounds)]
