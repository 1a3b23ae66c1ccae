"""A denoiser and its loss as one module, so that sharding has the head gathered while the loss runs."""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mdlm.batch import Batch
from mdlm.models import Denoiser, Mask
from mdlm.models.attention import dense_mask


class LossKernel(Protocol):
    def __call__(
        self, hidden: Tensor, matrix: Tensor, targets: Tensor, weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the weighted sum of the losses of the logits `hidden @ matrix.T`, and each loss, detached.

        `hidden` is (n, dim), and the products run in its dtype. `matrix` is (classes, dim).
        """


class Scorer(nn.Module):
    def __init__(
        self,
        model: Denoiser,
        cross_entropy: LossKernel,
        dtype: torch.dtype = torch.float32,
        make_mask: Callable[..., Mask] = dense_mask,
        training_loss: LossKernel | None = None,
    ) -> None:
        """`training_loss` replaces the cross-entropy in forward passes with gradients."""
        super().__init__()
        self.model = model
        self.cross_entropy = cross_entropy
        self.dtype = dtype
        self.make_mask = make_mask
        self.training_loss = training_loss or cross_entropy

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the batch's summed loss, and the weighted loss of each scored position."""
        mask = self.make_mask(batch.visibility) if batch.visibility else None
        with autocast(batch.tokens.device, self.dtype):
            hidden = self.model.hidden_at(
                batch.scored, batch.tokens, batch.positions, mask, None, **batch.conditioning
            )
        return self.loss(hidden, batch)

    def token_losses(self, batch: Batch) -> Tensor:
        """Return the weighted per-token losses of a CPU batch."""
        return self(batch.to(self.model.head().device))[1]

    def loss(self, hidden: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return what `forward` does, from the hidden states of the scored positions."""
        # The output matrix has no row for the mask, so the ids after it are one lower.
        classes = batch.targets - (batch.targets > self.model.vocabulary.mask_id).long()
        matrix = self.model.output_matrix()
        if (bias := self.model.head_bias()) is not None:
            hidden, matrix = _with_bias(hidden, matrix, self.model.without_mask_row(bias))
        kernel = self.training_loss if torch.is_grad_enabled() else self.cross_entropy
        total, losses = kernel(hidden.to(self.dtype), matrix, classes, batch.weights)
        return total, losses * batch.weights


def _with_bias(hidden: Tensor, matrix: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """Make the bias a column of the matrix, so that every kernel serves. Seven of zeros keep the width aligned."""
    return F.pad(hidden, (0, 8), value=1.0), torch.cat([matrix, F.pad(bias[:, None], (0, 7))], dim=1)


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16)
