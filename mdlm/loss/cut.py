"""The adapter over Apple's Cut Cross-Entropy (arXiv 2411.09009). Its twin is `ChunkedCrossEntropy`."""

import torch
from torch import Tensor

# The kernel adds its gradients up in bf16, so their error grows with the tokens of a call, and with the
# vocabulary. Between calls the head's gradient adds up in float32.
TOKENS_A_CALL = 4096


class CutCrossEntropy:
    def __init__(self) -> None:
        from cut_cross_entropy import linear_cross_entropy

        self.kernel = linear_cross_entropy

    def __call__(
        self, hidden: Tensor, matrix: Tensor, targets: Tensor, weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        cast = matrix.detach().to(hidden.dtype)
        impl = "cce" if hidden.is_cuda else "torch_compile"
        # The default `filter_eps` drops small gradients, which harms pretraining.
        parts = [
            self.kernel(
                states, _Cast.apply(matrix, cast), wanted, reduction="none", filter_eps=None, impl=impl
            )
            for states, wanted in zip(hidden.split(TOKENS_A_CALL), targets.split(TOKENS_A_CALL), strict=True)
        ]
        losses = torch.cat(parts)
        return (losses * weights).sum(), losses.detach()


class _Cast(torch.autograd.Function):
    """`matrix.to(cast.dtype)` without another copy: each call's gradient reaches `matrix` on its own."""

    @staticmethod
    def forward(ctx: object, matrix: Tensor, cast: Tensor) -> Tensor:
        return cast.view_as(cast)

    @staticmethod
    def backward(ctx: object, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient.float(), None
