"""lm-evaluation-harness, with the model `mdlm` registered. Every flag is the harness's own.

  python -m mdlm.harness --model mdlm --model_args checkpoint=runs/demo --tasks piqa --batch_size auto
  python -m mdlm.harness --model mdlm --tasks gsm8k --model_args checkpoint=runs/big,sampler=threshold

--model_args takes checkpoint, draws (32), seed, precision, tokenizer, trust_code, and the sampler's keys as
in `mdlm sample`. In Python, `import mdlm.harness` registers the model. `lm_eval run --help` lists the flags.
"""

import sys

if __name__ == "__main__" and sys.argv[1:] in ([], ["--help"], ["-h"]):  # before the slow imports
    print(__doc__.strip())
    sys.exit()

import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from mdlm import console
from mdlm.config.command import compose
from mdlm.config.instantiate import instantiate
from mdlm.errors import UserError
from mdlm.evals.choices import Pair, is_greedy, log_likelihoods, windows
from mdlm.lm import Precision, load

try:
    from lm_eval.api.model import LM
    from lm_eval.api.registry import register_model
    from tqdm import trange
except ImportError:
    raise SystemExit(
        "error: mdlm.harness needs lm-evaluation-harness. Install it: pip install lm-eval"
    ) from None

_GENERATED_TOKENS = 256  # the harness's own default


@register_model("mdlm")
class HarnessModel(LM):
    def __init__(
        self,
        checkpoint: str | None = None,
        draws: int = 32,
        seed: int = 0,
        precision: Precision = "fp32",
        tokenizer: str | None = None,
        trust_code: bool = False,
        device: str = "auto",
        batch_size: int | str = "auto",
        max_batch_size: int | None = None,
        **sampler: Any,
    ) -> None:
        super().__init__()
        if checkpoint is None:
            raise UserError("checkpoint= is required. Add --model_args checkpoint=runs/demo.")
        if unknown := [key for key in sampler if not key.startswith("sampler")]:
            raise UserError(f"Unknown key {unknown[0]} in --model_args. See python -m mdlm.harness --help.")
        overrides = [f"{key}={'null' if value is None else value}" for key, value in sampler.items()]
        self.sampler = instantiate(compose("sample", ["checkpoint=null", *overrides])["sampler"], "sampler")
        if device == "cuda:0" and not torch.cuda.is_available():  # the harness's default
            device = "auto"
        self.lm = load(str(checkpoint), device, trust_code, precision, tokenizer)
        if self.lm.tokenizer is None:
            raise UserError("The model has no tokenizer. Name one with --model_args tokenizer=.")
        self.sampler.check(self.lm.network)
        self.estimator, self.seed = self.lm.estimator(draws, seed), seed
        fitting = min(self.lm.batch_size, max_batch_size or self.lm.batch_size)
        self.batch_size = fitting if str(batch_size).startswith("auto") else int(batch_size)

    def loglikelihood(self, requests: Sequence[Any]) -> list[tuple[float, bool]]:
        pairs = [self._pair(*request.args) for request in requests]
        totals, greedy = self._score(pairs, check_greedy=True)
        return list(zip(totals.tolist(), greedy.tolist(), strict=True))

    def loglikelihood_rolling(self, requests: Sequence[Any]) -> list[float]:
        pairs: list[Pair] = [([], self.lm.encode(request.args[0])) for request in requests]
        return self._score(pairs, check_greedy=False)[0].tolist()

    def generate_until(self, requests: Sequence[Any]) -> list[str]:
        by_options = defaultdict(list)
        for index, request in enumerate(requests):
            by_options[repr(request.args[1])].append(index)
        texts = [""] * len(requests)
        for indices in by_options.values():
            options = requests[indices[0]].args[1]
            sampler, length = self._sampler(options), options.get("max_gen_toks", _GENERATED_TOKENS)
            stops = options.get("until") or []
            for start in trange(0, len(indices), self.batch_size, desc="generating", disable=None):
                batch = indices[start : start + self.batch_size]
                canvases = [self.lm.canvas(self.lm.encode(requests[i].args[0]), length, i) for i in batch]
                sampler.fill(self.lm.network, canvases, self.seed)
                for canvas in canvases:
                    texts[canvas.index] = _before(self.lm.text(canvas), stops)
        return texts

    def get_model_info(self) -> dict[str, Any]:
        """Joins the harness's saved results."""
        origin = {key: str(value) for key, value in self.lm.origin.items()}
        return {"mdlm": {**origin, "draws": self.estimator.draws, "sampler": repr(self.sampler)}}

    def _sampler(self, options: dict[str, Any]) -> Any:
        """As for the harness's own models, a task decodes greedily unless it asks to sample."""
        changes = {key: options[key] for key in ("temperature", "top_k", "top_p") if options.get(key)}
        if not options.get("do_sample", "temperature" in changes):
            changes["temperature"] = 0.0
        return dataclasses.replace(self.sampler, **changes)

    def _pair(self, question: str, answer: str) -> Pair:
        # As the harness does: a trailing space starts the answer's first word, and both are encoded as one.
        start = len(self.lm.encode(question.rstrip()))
        whole = self.lm.encode(question + answer)
        return whole[:start], whole[start:]

    def _score(self, pairs: Sequence[Pair], check_greedy: bool) -> tuple[np.ndarray, np.ndarray]:
        rows = [(owner, row) for owner, pair in enumerate(pairs) for row in windows(*pair, self.lm.context)]
        rows.sort(key=lambda entry: -sum(map(len, entry[1])))  # little padding, and the largest batch first
        totals, greedy = np.zeros(len(pairs)), np.ones(len(pairs), bool)
        for start in trange(0, len(rows), self.batch_size, desc="scoring", disable=None):
            owners, batch = zip(*rows[start : start + self.batch_size], strict=True)
            np.add.at(totals, list(owners), log_likelihoods(self.estimator, batch, self.batch_size))
            if check_greedy:
                np.logical_and.at(greedy, list(owners), is_greedy(self.lm.network, batch))
        return totals, greedy


def _before(text: str, stops: str | Sequence[str]) -> str:
    places = [text.find(stop) for stop in ([stops] if isinstance(stops, str) else stops) if stop]
    return text[: min((place for place in places if place >= 0), default=len(text))]


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    try:
        cli_evaluate()
    except UserError as error:
        console.error(str(error))
        sys.exit(1)
