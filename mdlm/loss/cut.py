"""The adapter over Apple's Cut Cross-Entropy (arXiv 2411.09009). Its twin is `ChunkedCrossEntropy`."""

from torch import Tensor


class CutCrossEntropy:
    name = "cut-cross-entropy"

    def __init__(self) -> None:
        from cut_cross_entropy import linear_cross_entropy

        self.kernel = linear_cross_entropy

    def __call__(
        self, hidden: Tensor, matrix: Tensor, targets: Tensor, weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        losses = self.kernel(
            hidden,
            matrix.to(hidden.dtype),
            targets,
            reduction="none",
            filter_eps=None,  # the default drops small gradients, which harms pretraining
            impl="cce" if hidden.is_cuda else "torch_compile",
        )
        return (losses * weights).sum(), losses.detach()
