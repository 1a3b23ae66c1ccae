"""A denoiser and its loss as one module, so that sharding has the head gathered while the loss runs."""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor, nn

from mdlm.batch import Batch, Visibility
from mdlm.models import Denoiser, Mask
from mdlm.models.attention import dense_mask


class CrossEntropy(Protocol):
    def __call__(
        self, hidden: Tensor, matrix: Tensor, targets: Tensor, weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The weighted sum of the losses of softmax(hidden @ matrix.T), and each loss without a gradient.

        `hidden` is (n, dim), and the products run in its dtype. `matrix` is (classes, dim).
        """


class Scorer(nn.Module):
    def __init__(
        self,
        model: Denoiser,
        cross_entropy: CrossEntropy,
        dtype: torch.dtype = torch.float32,
        make_mask: Callable[[Visibility], Mask] = dense_mask,
    ) -> None:
        super().__init__()
        self.model, self.cross_entropy, self.dtype, self.make_mask = model, cross_entropy, dtype, make_mask

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The batch's summed loss, and each scored position's weighted share of it."""
        mask = self.make_mask(batch.visibility) if batch.visibility else None
        with autocast(batch.tokens.device, self.dtype):
            hidden = self.model(batch.tokens, batch.positions, mask, **batch.conditioning)
        hidden = hidden.flatten(0, 1).index_select(0, batch.scored).to(self.dtype)
        classes = (
            batch.targets - (batch.targets > self.model.vocabulary.mask_id).long()
        )  # skips the mask's row
        total, losses = self.cross_entropy(hidden, self.model.output_matrix(), classes, batch.weights)
        return total, losses * batch.weights


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16)
