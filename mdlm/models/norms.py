"""Norms over the last dimension. They compute in float32, whatever the precision of the input and weights."""

from collections.abc import Callable
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class Norm(nn.Module):
    kernel: ClassVar[Callable[..., Tensor]]

    def __init__(self, dim: int, eps: float, gain: bool = True, bias: bool = False) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(dim)) if gain else None
        self.bias = nn.Parameter(torch.zeros(dim)) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        gain = None if self.weight is None else self.weight.float()
        x = self.kernel(x.float(), x.shape[-1:], gain, eps=self.eps)
        return x if self.bias is None else x + self.bias


class RMSNorm(Norm):
    kernel = staticmethod(F.rms_norm)


class LayerNorm(Norm):
    kernel = staticmethod(F.layer_norm)
