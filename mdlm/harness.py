"""lm-evaluation-harness, with the model `mdlm` registered. Every flag is the harness's own.

  python -m mdlm.harness --model mdlm --model_args checkpoint=runs/demo --tasks piqa --batch_size auto
  python -m mdlm.harness --model mdlm --tasks gsm8k --model_args checkpoint=runs/big,sampler=threshold

--model_args takes checkpoint, draws (32), seed, precision, tokenizer, trust_code, and the sampler's keys as
in `mdlm sample`. In Python, `import mdlm.harness` registers the model. `lm_eval run --help` lists the flags.
"""

import sys

from mdlm.run import harness_command

if __name__ == "__main__":  # before the slow imports
    if sys.argv[1:] in ([], ["--help"], ["-h"]):
        print(__doc__.strip())
        sys.exit()
    with harness_command.reported():
        sys.argv[1:] = harness_command.check_flags(sys.argv[1:])

import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field

from mdlm import console
from mdlm.config.command import compose
from mdlm.config.instantiate import checked, instantiate
from mdlm.errors import Count, Seed, UserError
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
_LENGTH_KEYS = ("max_gen_toks", "max_new_tokens", "max_tokens", "max_completion_tokens")  # tasks use them all


@dataclasses.dataclass(frozen=True)
class Settings:
    """--model_args without the sampler's keys, and what the harness adds from its own flags."""

    checkpoint: str | Path
    draws: Count = 32
    seed: Seed = 0
    precision: Precision = "fp32"
    tokenizer: str | None = None
    trust_code: bool = False
    device: str = "auto"
    batch_size: Count | Annotated[str, Field(pattern="^auto")] = "auto"
    max_batch_size: Count | None = None


@register_model("mdlm")
class HarnessModel(LM):
    def __init__(self, checkpoint: str | Path | None = None, **arguments: Any) -> None:
        super().__init__()
        if checkpoint is None:
            raise UserError("checkpoint= is required. Add --model_args checkpoint=runs/demo.")
        arguments.pop("trust_remote_code", None)  # that flag is for the tasks' data; ours is trust_code
        sampler = {key: arguments.pop(key) for key in list(arguments) if key.startswith("sampler")}
        s = Settings(**checked(Settings, {"checkpoint": checkpoint, **arguments}))
        overrides = [f"{key}={'null' if value is None else value}" for key, value in sampler.items()]
        self.sampler = instantiate(compose("sample", ["checkpoint=null", *overrides])["sampler"], "sampler")
        is_default = s.device == "cuda:0" and not torch.cuda.is_available()  # the harness's, on any machine
        self.lm = load(
            s.checkpoint, "auto" if is_default else s.device, s.trust_code, s.precision, s.tokenizer
        )
        if self.lm.model.vocabulary.image:
            raise UserError(f"checkpoint={checkpoint} is a model of images. Score it with mdlm evaluate.")
        if self.lm.tokenizer is None:
            raise UserError("The model has no tokenizer. Name one with --model_args tokenizer=.")
        self.sampler.check(self.lm.network)
        self.estimator, self.seed = self.lm.estimator(s.draws, s.seed), s.seed
        fitting = min(self.lm.batch_size, s.max_batch_size or self.lm.batch_size)
        self.batch_size = s.batch_size if isinstance(s.batch_size, int) else fitting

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
            sampler, stops = self._sampler(options), options.get("until") or []
            length = next((options[key] for key in _LENGTH_KEYS if options.get(key)), _GENERATED_TOKENS)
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
    console.start_logging()
    with harness_command.reported():
        harness_command.evaluate()
