"""The loss of one token, as a function of its logits."""

from abc import ABC, abstractmethod

from torch import Tensor
from torch.nn import functional as F


class Loss(ABC):
    """The objective's weights multiply what it returns. Validation always uses the plain cross-entropy."""

    @abstractmethod
    def __call__(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Return the loss of each token of one chunk, (tokens,).

        `logits` is (tokens, classes) in float32, and `targets` is (tokens,). The classes are the token ids
        without the mask's, so where the mask is one of the tokens, those after it are one lower.
        """


class CrossEntropy(Loss):
    """Training computes this one with a fused kernel. A subclass that changes it is run as it is written."""

    def __call__(self, logits: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(logits, targets, reduction="none")

    @staticmethod
    def is_plain(loss: Loss | None) -> bool:
        return loss is None or type(loss) is CrossEntropy
