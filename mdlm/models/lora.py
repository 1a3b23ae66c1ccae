"""Low-rank adaptation (Hu et al., arXiv 2106.09685): the weights are frozen, and each matrix learns W + scale B A."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mdlm.errors import Count, Positive

FACTORS = ("lora_a", "lora_b")  # the parameters that a linear module gains


@dataclass(frozen=True)
class LoRA:
    rank: Count
    alpha: Positive

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    def apply(self, model: Any) -> None:
        """Freeze a denoiser, and give factors to each linear module of its layers. A fused one has a single A."""
        model.requires_grad_(False)
        for linear in model.layers.modules():
            if isinstance(linear, nn.Linear):
                device = linear.weight.device
                linear.lora_a = nn.Parameter(torch.empty(self.rank, linear.in_features, device=device))
                linear.lora_b = nn.Parameter(torch.empty(linear.out_features, self.rank, device=device))
                vars(linear)["lora_scale"] = self.scale
                linear.register_forward_hook(_add_update)


def no_adapter() -> None:
    """What `adapter=none` builds."""


def factor_names(model: nn.Module) -> list[str]:
    return [name for name, _ in model.named_parameters() if name.endswith(FACTORS)]


def stored_parameters(model: nn.Module) -> dict[str, Tensor]:
    """Return what a checkpoint holds of the model: its adapter, or else all of it."""
    parameters: dict[str, Tensor] = dict(model.named_parameters())
    return {name: parameters[name] for name in factor_names(model)} or parameters


@contextmanager
def disabled(model: nn.Module) -> Iterator[None]:
    """Run the base model."""
    scales = {module: module.lora_scale for module in model.modules() if hasattr(module, "lora_scale")}
    for module in scales:
        vars(module)["lora_scale"] = 0.0
    try:
        yield
    finally:
        for module, scale in scales.items():
            vars(module)["lora_scale"] = scale


def _add_update(linear: Any, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    if not linear.lora_scale:
        return output
    return output + F.linear(linear.lora_scale * F.linear(inputs[0], linear.lora_a), linear.lora_b)
