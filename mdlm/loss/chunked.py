"""The reference loss kernels. They take a chunk of tokens at a time, and form the gradient in the forward pass."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from mdlm.errors import UserError
from mdlm.loss.losses import Loss
from mdlm.models.attention import is_on_cpu

_CLASS_MULTIPLE = 64  # at other sizes, cuBLAS takes kernels that are several times slower (pytorch#146817)

# A chunk's losses, and the gradient of their weighted sum with respect to its logits. If there is a third, each
# token's gradient is still to be multiplied by it, which is cheaper on the hidden states than on the logits.
_ChunkResult = tuple[Tensor, Tensor, Tensor | None]


class ChunkedCrossEntropy:
    """Holds at most `chunk_logits` logits. Nothing is recomputed: three products, as in the plain loss."""

    def __init__(self, chunk_logits: int = 2**24, compiled: bool = False) -> None:
        self.chunk_logits = chunk_logits
        self.softmax = torch.compile(_softmax_loss, dynamic=True) if compiled else _softmax_loss

    def __call__(
        self, hidden: Tensor, matrix: Tensor, targets: Tensor, weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        chunk_size = _chunk_size(hidden, matrix, self.chunk_logits)
        if torch.is_grad_enabled():
            return _WithGradient.apply(hidden, matrix, targets, weights, chunk_size, self._chunk)
        padded = _padded(matrix, hidden)
        losses = torch.cat(
            [
                F.cross_entropy(_logits(states, padded, len(matrix)).float(), wanted, reduction="none")
                for states, wanted in zip(hidden.split(chunk_size), targets.split(chunk_size), strict=True)
            ]
        )
        return (losses * weights).sum(), losses

    def _chunk(
        self, hidden: Tensor, padded: Tensor, classes: int, targets: Tensor, weights: Tensor
    ) -> _ChunkResult:
        rows = torch.arange(len(targets), device=hidden.device)
        # At the target the gradient is p - 1, formed in float32: bf16 would round it to 0 as p nears 1.
        if _is_cpu_float32(hidden):
            # MKL's three products are a tenth faster with the vocabulary as the outer dimension.
            losses, gradient, totals = _exponentiate_in_place((padded @ hidden.T).T, targets)
            gradient[rows, targets] = totals * torch.expm1(-losses)
            return losses, gradient, weights / totals
        losses, gradient = self.softmax(_logits(hidden, padded, classes), targets, weights)
        gradient[rows, targets] = (weights * torch.expm1(-losses)).to(gradient.dtype)
        return losses, gradient, None


class ChunkedLoss:
    """Runs any `Loss`, whose gradient autograd finds one chunk at a time."""

    def __init__(self, loss: Loss, chunk_logits: int = 2**24) -> None:
        self.loss = loss
        self.chunk_logits = chunk_logits // 4  # autograd keeps several float32 tensors of the logits' size

    def __call__(
        self, hidden: Tensor, matrix: Tensor, targets: Tensor, weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        chunk_size = _chunk_size(hidden, matrix, self.chunk_logits)
        return _WithGradient.apply(hidden, matrix, targets, weights, chunk_size, self._chunk)

    def _chunk(
        self, hidden: Tensor, padded: Tensor, classes: int, targets: Tensor, weights: Tensor
    ) -> _ChunkResult:
        logits = (hidden @ padded.T).requires_grad_()
        with torch.enable_grad():
            # A copy, so that the loss may change it in place.
            losses = self.loss(logits[:, :classes].to(torch.float32, copy=True), targets)
        if not isinstance(losses, Tensor) or losses.shape != targets.shape or not losses.requires_grad:
            raise UserError(
                f"task.loss: {type(self.loss).__name__} must return one loss for each token, as a differentiable "
                'tensor of the shape of its targets. Pass reduction="none", and take no mean.'
            )
        (gradient,) = torch.autograd.grad(losses, logits, weights.to(losses.dtype))
        is_padding = weights == 0  # whatever the loss makes of those, even infinity, must not count
        return losses.detach().masked_fill(is_padding, 0), gradient.masked_fill(is_padding[:, None], 0), None


def _chunk_size(hidden: Tensor, matrix: Tensor, chunk_logits: int) -> int:
    """Return the tokens in each of the fewest equal chunks that have at most `chunk_logits` logits."""
    chunks = math.ceil(len(hidden) * len(matrix) / chunk_logits)
    return math.ceil(len(hidden) / chunks)


def _is_cpu_float32(hidden: Tensor) -> bool:
    return hidden.is_cpu and hidden.dtype == torch.float32


def _padded(matrix: Tensor, hidden: Tensor) -> Tensor:
    """Return the output matrix in the dtype of `hidden`, with rows of zeros up to an aligned size."""
    padding = 0 if _is_cpu_float32(hidden) else -len(matrix) % _CLASS_MULTIPLE
    cast = matrix.to(hidden.dtype)
    return F.pad(cast, (0, 0, 0, padding)) if padding else cast


def _logits(hidden: Tensor, padded: Tensor, classes: int) -> Tensor:
    logits = hidden @ padded.T
    logits[:, classes:].fill_(-math.inf)
    return logits


def _softmax_loss(logits: Tensor, targets: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Return each token's loss, and its weighted probabilities: the logits' gradient everywhere but at the target."""
    log_probs = logits.log_softmax(-1, dtype=torch.float32)
    losses = -log_probs.gather(1, targets[:, None])[:, 0]
    gradient = log_probs.exp_().mul_(weights[:, None]).to(logits.dtype)
    return losses, gradient


def _exponentiate_in_place(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return each token's loss, its probabilities before they are divided by their total, and that total."""
    logits -= logits.amax(-1, keepdim=True)
    at_target = logits.gather(1, targets[:, None])[:, 0]
    totals = logits.exp_().sum(-1)
    return totals.log() - at_target, logits, totals


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if left.dtype == total.dtype:
        total.addmm_(left, right)
        return
    # On a CPU, adding bf16 to float32 first converts all of it; piece by piece, that stays in the cache.
    piece = 2**18 if is_on_cpu(total) else total.numel()
    for target, source in zip(total.view(-1).split(piece), (left @ right).view(-1).split(piece), strict=True):
        target += source


class _WithGradient(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        matrix: Tensor,
        targets: Tensor,
        weights: Tensor,
        chunk_size: int,
        run_chunk: Any,
    ) -> tuple[Tensor, Tensor]:
        classes = len(matrix)
        padded = _padded(matrix, hidden)
        losses = torch.empty_like(weights)
        hidden_grad = torch.empty_like(hidden)
        # Chunks add up in float32. A frozen head needs no gradient.
        matrix_grad = torch.zeros_like(padded, dtype=torch.float32) if matrix.requires_grad else None
        for start in range(0, len(hidden), chunk_size):
            chunk = slice(start, start + chunk_size)
            states = hidden[chunk]
            losses[chunk], logits_grad, scale = run_chunk(
                states, padded, classes, targets[chunk], weights[chunk]
            )
            torch.mm(logits_grad, padded, out=hidden_grad[chunk])
            if scale is not None:
                hidden_grad[chunk] *= scale[:, None]
                states = states * scale[:, None]
            if matrix_grad is not None:
                _add_product(matrix_grad, logits_grad.T, states)
            del logits_grad
        ctx.gradients = hidden_grad, None if matrix_grad is None else matrix_grad[:classes]
        ctx.mark_non_differentiable(losses)
        return (losses * weights).sum(), losses

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        hidden_grad, matrix_grad = ctx.gradients
        del ctx.gradients
        if matrix_grad is not None:
            matrix_grad.mul_(upstream)
        return hidden_grad.mul_(upstream), matrix_grad, None, None, None, None
