"""The quality of samples. Repetition improves perplexity under a judge, so entropy stands beside it."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from mdlm.errors import UserError


def entropy(tokens: np.ndarray) -> float:
    """Of one sample's token frequencies, in nats."""
    shares = np.unique(tokens, return_counts=True)[1] / len(tokens)
    return float((shares * np.log(1 / shares)).sum())


class Judge:
    """A causal language model in transformers' format. It reads text with its own tokenizer, in float32."""

    def __init__(self, name: str, device: torch.device | str = "cpu") -> None:
        try:
            import transformers
        except ImportError:
            raise UserError("judge= needs transformers. Install it: pip install transformers") from None
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        try:
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            self.model, loaded = transformers.AutoModelForCausalLM.from_pretrained(
                name,
                dtype=torch.float32,
                use_safetensors=True,
                trust_remote_code=False,
                output_loading_info=True,
            )
            if loaded["missing_keys"]:
                raise ValueError(f"its weights lack {min(loaded['missing_keys'])}")
        except Exception as error:  # transformers passes on the errors of the Hub's client and its parsers
            raise UserError(
                f"judge={name} cannot be loaded: {str(error).splitlines()[0].rstrip('.')}. "
                "Name a causal language model with safetensors weights, on the Hub or in a folder."
            ) from None
        self.model.to(device).eval()
        self.context = getattr(self.model.config, "max_position_embeddings", 1024)

    @torch.no_grad()
    def score(self, text: str) -> tuple[float, int]:
        """The nats of every token but the first, and their number. Windows overlap by one token."""
        ids = torch.tensor(self.tokenizer(text, add_special_tokens=False).input_ids, device=self.model.device)
        nats = 0.0
        for start in range(0, len(ids) - 1, self.context - 1):
            window = ids[start : start + self.context]
            logits = self.model(window[None], use_cache=False).logits[0, :-1]
            nats += torch.nn.functional.cross_entropy(logits, window[1:], reduction="sum").item()
        return nats, max(0, len(ids) - 1)


def quality(judge: Judge, texts: Sequence[str], rows: Sequence[np.ndarray]) -> dict[str, Any]:
    """`rows` holds the same texts in the tokens of the model under test."""
    nats, counts = np.array([judge.score(text) for text in texts]).T
    perplexity = stderr = None
    if counts.any():
        mean = nats.sum() / counts.sum()
        perplexity, n = math.exp(mean), len(texts)
        if n > 1:  # of a ratio of sums, carried through exp
            stderr = perplexity * math.sqrt(((nats - mean * counts) ** 2).sum() * n / (n - 1)) / counts.sum()
    return {
        "perplexity": perplexity,
        "perplexity_stderr": stderr,
        "entropy": float(np.mean([entropy(row) for row in rows])),
        "count": len(texts),
    }
