"""The adapter over Apple's Cut Cross-Entropy (arXiv 2411.09009). `ChunkedCrossEntropy` is its reference."""

import importlib.util
from pathlib import Path

from torch import Tensor

from mdlm.errors import UserError

INSTALL = "pip install 'cut-cross-entropy @ git+https://github.com/apple/ml-cross-entropy'"


def has_exact_kernel() -> bool:
    """Return whether the installed kernel sums gradients in float32, and finishes its stores before it frees a lock.

    Release 25.1.1 does neither: its gradients are 3% off at 49,152 classes, and its threads race.
    """
    spec = importlib.util.find_spec("cut_cross_entropy")
    if spec is None or spec.origin is None:
        return False
    source = b"".join(file.read_bytes() for file in Path(spec.origin).parent.glob("*.py"))
    return b"accum_e_fp32" in source and b"debug_barrier" in source


class CutCrossEntropy:
    def __init__(self, device_type: str) -> None:
        from cut_cross_entropy import linear_cross_entropy

        self.kernel = linear_cross_entropy
        self.options: dict[str, object] = {"impl": "torch_compile"}
        if device_type == "cuda":
            if not has_exact_kernel():
                raise UserError(f"this version's gradients are inexact; run: {INSTALL}")
            # The default `filter_eps` drops small gradients, which harms pretraining.
            self.options = {"impl": "cce", "filter_eps": None, "accum_e_fp32": True, "accum_c_fp32": True}

    def __call__(
        self, hidden: Tensor, matrix: Tensor, targets: Tensor, weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        losses = self.kernel(hidden, matrix.to(hidden.dtype), targets, reduction="none", **self.options)
        return (losses * weights).sum(), losses.detach()
