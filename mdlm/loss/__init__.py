"""One weighted cross-entropy at the scored positions, which never holds tokens × vocabulary logits."""

from mdlm.loss.chunked import ChunkedCrossEntropy
from mdlm.loss.cut import CutCrossEntropy
from mdlm.loss.scorer import CrossEntropy, Scorer

__all__ = ["ChunkedCrossEntropy", "CrossEntropy", "CutCrossEntropy", "Scorer"]
