"""From logits to tokens."""

import math

import torch
from torch import Tensor


def draw(logits: Tensor, uniform: Tensor, temperature: float, top_k: int | None, top_p: float) -> Tensor:
    """One token for each row of (n, vocabulary) logits, by inverting the CDF at (n,) numbers in [0, 1).

    Both are float64: in float32, rare tokens win too seldom, which acts as a lower temperature and flatters
    generative perplexity (arXiv 2409.02908).
    """
    if temperature == 0:
        return logits.argmax(-1)
    logits = (logits - logits.amax(-1, keepdim=True)) / temperature
    if top_k is not None and top_k < logits.shape[1]:
        logits = torch.full_like(logits, -math.inf).scatter(1, *reversed(logits.topk(top_k)))
    probabilities = logits.softmax(-1)
    if top_p < 1:
        ranked, tokens = probabilities.sort(dim=-1, descending=True, stable=True)
        probabilities = probabilities.scatter(1, tokens, ranked * (ranked.cumsum(-1) - ranked < top_p))
    cumulative = probabilities.cumsum(-1)
    # The point lies in (0, total], where the first token to reach it has a probability above 0.
    return torch.searchsorted(cumulative, (1 - uniform[:, None]) * cumulative[:, -1:])[:, 0]
