"""lm-evaluation-harness, with the model `mdlm` registered. Every flag is the harness's own.

  python -m mdlm.harness --model mdlm --model_args checkpoint=runs/demo --tasks piqa --batch_size auto
  python -m mdlm.harness --model mdlm --tasks gsm8k --model_args checkpoint=runs/big,sampler=threshold

--model_args takes checkpoint, draws (32), seed, precision, tokenizer, trust_code, and the sampler's keys as
in `mdlm sample`. In Python, `import mdlm.harness` registers the model. `lm_eval run --help` lists the flags.
"""

import sys

from mdlm.evals import harness_command

if __name__ == "__main__":  # before the slow imports
    if sys.argv[1:] in ([], ["--help"], ["-h"]):
        print(__doc__.strip())
        sys.exit()
    with harness_command.reported():
        sys.argv[1:] = harness_command.check_flags(sys.argv[1:])

import dataclasses
import logging
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field

from mdlm.config.command import compose
from mdlm.config.instantiate import checked, instantiate
from mdlm.core import console
from mdlm.data.template import PLAIN_TEMPLATE
from mdlm.errors import Count, Seed, UserError
from mdlm.evals.choices import Pair, is_greedy, log_likelihoods, windows
from mdlm.lm import Precision, load
from mdlm.sampling import Canvas, Sampler

try:
    from lm_eval.api.model import LM
    from lm_eval.api.registry import register_model
    from tqdm import trange
except ImportError:
    raise SystemExit("error: mdlm.harness needs lm-evaluation-harness: pip install lm-eval") from None

log = logging.getLogger("mdlm.harness")

_GENERATED_TOKENS = 256  # the harness's own default
_LENGTH_KEYS = ("max_gen_toks", "max_new_tokens", "max_tokens", "max_completion_tokens")  # tasks use them all


@dataclasses.dataclass(frozen=True)
class Settings:
    """The keys of --model_args other than the sampler's, and those that the harness adds from its flags."""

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
        sampler_keys = {key: arguments.pop(key) for key in list(arguments) if key.startswith("sampler")}
        settings = Settings(**checked(Settings, {"checkpoint": checkpoint, **arguments}))
        self.sampler = _sampler_from(sampler_keys)
        device = settings.device
        if device == "cuda:0" and not torch.cuda.is_available():  # the harness's default, on any machine
            device = "auto"
        self.lm = load(checkpoint, device, settings.trust_code, settings.precision, settings.tokenizer)
        if self.lm.model.vocabulary.image:
            raise UserError(f"checkpoint={checkpoint} is a model of images. Score it with mdlm evaluate.")
        if self.lm.tokenizer is None:
            raise UserError("The model has no tokenizer. Name one with --model_args tokenizer=.")
        self.sampler.check(self.lm.network)
        self.tokenizer = self.lm.tokenizer
        self.estimator = self.lm.estimator(settings.draws, settings.seed)
        self.seed = settings.seed
        fitting = min(self.lm.batch_size, settings.max_batch_size or self.lm.batch_size)
        self.batch_size = settings.batch_size if isinstance(settings.batch_size, int) else fitting

    def loglikelihood(self, requests: Sequence[Any]) -> list[tuple[float, bool]]:
        pairs = [self._pair(*request.args) for request in requests]
        self._warn_of_cuts(sum(len(asked + answer) > self.lm.context for asked, answer in pairs if asked))
        totals, greedy = self._score(pairs, check_greedy=True)
        return list(zip(totals.tolist(), greedy.tolist(), strict=True))

    def loglikelihood_rolling(self, requests: Sequence[Any]) -> list[float]:
        pairs = [(self.tokenizer.start_ids, self.tokenizer.encode(request.args[0])) for request in requests]
        return self._score(pairs, check_greedy=False)[0].tolist()

    def generate_until(self, requests: Sequence[Any]) -> list[str]:
        by_options = defaultdict(list)
        for index, request in enumerate(requests):
            by_options[repr(request.args[1])].append(index)
        texts = {}
        for indices in by_options.values():
            prompts = {index: requests[index].args[0] for index in indices}
            texts.update(self._generate(prompts, options=requests[indices[0]].args[1]))
        return [texts[index] for index in range(len(requests))]

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        template = self.tokenizer.template
        if add_generation_prompt:
            return template.prompt(chat_history)
        *history, begun = chat_history  # a task may begin the answer
        return template.prompt(history) + template.frame()[0] + begun["content"]

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        """Return the template, which the harness saves with its results."""
        if isinstance(chat_template, str):
            raise UserError("--apply_chat_template takes no name: the model has only its own template.")
        return str(self.tokenizer.chat_template or PLAIN_TEMPLATE) if chat_template else None

    @property
    def tokenizer_name(self) -> str:
        """The key of the harness's cache of requests."""
        return self.tokenizer.fingerprint

    def get_model_info(self) -> dict[str, Any]:
        """Return the settings, which the harness saves with its results."""
        origin = {key: str(value) for key, value in self.lm.origin.items()}
        return {"mdlm": {**origin, "draws": self.estimator.draws, "sampler": repr(self.sampler)}}

    def _generate(self, prompts: dict[int, str], options: dict[str, Any]) -> dict[int, str]:
        """Continue prompts by their index. As in the harness's own models, a task is greedy unless it samples."""
        lm = self.lm
        changes = {key: options[key] for key in ("temperature", "top_k", "top_p") if options.get(key)}
        if not options.get("do_sample", "temperature" in changes):
            changes["temperature"] = 0.0
        sampler = dataclasses.replace(self.sampler, **changes)
        length = next((options[key] for key in _LENGTH_KEYS if options.get(key)), _GENERATED_TOKENS)
        # A prompt gives way to the tokens that are asked for.
        kept = lm.context - length if length < lm.context else lm.context // 2
        encoded = [(index, *self._encode(prompt)) for index, prompt in prompts.items()]
        self._warn_of_cuts(sum(len(ids) > kept for _, ids, _ in encoded))
        texts = {}
        for start in trange(0, len(encoded), self.batch_size, desc="generating", disable=None):
            batch = encoded[start : start + self.batch_size]
            canvases = []
            for index, ids, is_chat in batch:
                ids = ids[max(0, len(ids) - kept) :]
                if is_chat:
                    canvases.append(Canvas(ids, index, room=min(length, lm.context - len(ids))))
                else:
                    canvases.append(lm.canvas(ids, length, index, truncate=True))
            sampler.fill(lm.network, canvases, self.seed)
            for (index, _, is_chat), canvas in zip(batch, canvases, strict=True):
                text = lm.reply(canvas) if is_chat else lm.text(canvas)
                texts[index] = _before_stop(text, options.get("until") or [])
        return texts

    def _encode(self, text: str) -> tuple[list[int], bool]:
        """Return the ids, and whether they are chat. The harness hands both kinds over as bare text."""
        if self.tokenizer.template.is_prompt(text):
            return self.tokenizer.encode_rendered([text])[0], True
        return self.lm.encode(text), False

    def _pair(self, question: str, answer: str) -> Pair:
        if self.tokenizer.template.is_prompt(question):
            asked, whole = self.tokenizer.encode_rendered([question, question + answer])
        else:  # as in the harness, a trailing space starts the answer's first word
            asked = self.lm.encode(question.rstrip())
            whole = self.lm.encode(question + answer)
            answer = question[len(question.rstrip()) :] + answer
        if whole[: len(asked)] != asked:  # a token spans the join
            return asked, self.tokenizer.encode_after(answer)
        return asked, whole[len(asked) :]

    def _score(self, pairs: Sequence[Pair], check_greedy: bool) -> tuple[np.ndarray, np.ndarray]:
        context = self.lm.context
        parts = [(index, part) for index, pair in enumerate(pairs) for part in windows(*pair, context)]
        parts.sort(key=lambda entry: -sum(map(len, entry[1])))  # little padding, and the largest batch first
        totals = np.zeros(len(pairs))
        greedy = np.ones(len(pairs), bool)
        for start in trange(0, len(parts), self.batch_size, desc="scoring", disable=None):
            indices, batch = zip(*parts[start : start + self.batch_size], strict=True)
            np.add.at(totals, list(indices), log_likelihoods(self.estimator, batch, self.batch_size))
            if check_greedy:
                np.logical_and.at(greedy, list(indices), is_greedy(self.lm.network, batch))
        return totals, greedy

    def _warn_of_cuts(self, count: int) -> None:
        if count:
            log.warning(f"{count:,} prompts lose their start, to fit a context of {self.lm.context:,}.")


def _sampler_from(keys: dict[str, Any]) -> Sampler:
    if not keys:
        return Sampler()
    overrides = [f"{key}={'null' if value is None else value}" for key, value in keys.items()]
    return instantiate(compose("sample", ["checkpoint=null", *overrides])["sampler"], "sampler")


def _before_stop(text: str, stops: str | Sequence[str]) -> str:
    stops = [stops] if isinstance(stops, str) else stops
    return text[: min((text.index(stop) for stop in stops if stop and stop in text), default=len(text))]


if __name__ == "__main__":
    console.start_logging()
    with harness_command.reported():
        harness_command.evaluate()
