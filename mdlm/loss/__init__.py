"""The weighted loss at the scored positions, which never holds tokens × vocabulary logits."""

from mdlm.loss.chunked import ChunkedCrossEntropy, ChunkedLoss
from mdlm.loss.cut import CutCrossEntropy
from mdlm.loss.losses import CrossEntropy, Loss
from mdlm.loss.scorer import LossKernel, Scorer

__all__ = [
    "ChunkedCrossEntropy",
    "ChunkedLoss",
    "CrossEntropy",
    "CutCrossEntropy",
    "Loss",
    "LossKernel",
    "Scorer",
]
