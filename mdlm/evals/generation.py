"""The quality of samples. Repetition improves perplexity under a judge, so entropy stands beside it."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from mdlm.data import Source
from mdlm.errors import UserError
from mdlm.evals.held_out import progress
from mdlm.sampling import Sampler
from mdlm.sampling.canvas import entropy

if TYPE_CHECKING:
    from mdlm.lm import LanguageModel


class SampleQuality:
    """Compares unprompted samples with as many passages of real text. The constructor does all the checks."""

    def __init__(
        self, lm: "LanguageModel", sampler: Sampler, source: Source, length: int, count: int, judge: str
    ) -> None:
        if lm.tokenizer is None:
            raise UserError("samples= are judged as text, which needs a tokenizer. Add data.tokenizer=.")
        sampler.check(lm.network)
        self.lm = lm
        self.sampler = sampler
        self.canvases = [lm.canvas([], length, index) for index in range(count)]
        self.real = passages(source, length, count, lm.mask_id)
        self.judge = Judge(judge, lm.network.device)

    def measure(self, seed: int) -> dict[str, Any]:
        lm = self.lm
        for start in progress(range(0, len(self.canvases), lm.batch_size), "samples"):
            self.sampler.fill(lm.network, self.canvases[start : start + lm.batch_size], seed)
        texts = [lm.text(canvas) for canvas in self.canvases]
        generated = quality(self.judge, texts, [canvas.tokens for canvas in self.canvases])
        passes = sum(canvas.passes for canvas in self.canvases) / len(self.canvases)
        real = quality(self.judge, [lm.decode(tokens) for tokens in self.real], self.real)
        return {"generated": generated | {"passes": passes, "texts": texts}, "real": real}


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
        """Return the nats of every token but the first, and their number. Windows overlap by one token."""
        ids = torch.tensor(self.tokenizer(text, add_special_tokens=False).input_ids, device=self.model.device)
        nats = 0.0
        for start in range(0, len(ids) - 1, self.context - 1):
            window = ids[start : start + self.context]
            logits = self.model(window[None], use_cache=False).logits[0, :-1]
            nats += torch.nn.functional.cross_entropy(logits, window[1:], reduction="sum").item()
        return nats, max(0, len(ids) - 1)


def quality(judge: Judge, texts: Sequence[str], sequences: Sequence[np.ndarray]) -> dict[str, Any]:
    """Return the texts' perplexity under the judge, and the entropy of their `sequences` of the model's ids."""
    nats, tokens = np.array([judge.score(text) for text in texts]).T
    count = len(texts)
    perplexity = stderr = None
    if tokens.any():
        mean = nats.sum() / tokens.sum()
        perplexity = math.exp(mean)
        if count > 1:  # the standard error of a ratio of sums, carried through exp
            variance = ((nats - mean * tokens) ** 2).sum() * count / (count - 1)
            stderr = perplexity * math.sqrt(variance) / tokens.sum()
    mean_entropy = float(np.mean([entropy(sequence) for sequence in sequences]))
    return {"perplexity": perplexity, "perplexity_stderr": stderr, "entropy": mean_entropy, "count": count}


def passages(source: Source, length: int, count: int, mask_id: int) -> list[np.ndarray]:
    """Return up to `count` sequences of exactly `length` tokens, evenly spread and without overlap."""
    whole = min(source.count(length), source.tokens // length)
    indices = np.linspace(0, whole, min(count, whole), endpoint=False).astype(np.int64)
    rows = source.ordered(indices, length) if whole else None
    if rows is None or not (rows.loss_mask | (rows.tokens == mask_id)).all():  # chat has prompts and padding
        raise UserError(
            f"samples= are compared with plain text of the same length, and data.path has no {length} tokens "
            "of it together. Lower length=, or name a longer text."
        )
    return list(rows.tokens)
