"""A trained model in Python: `mdlm.load("runs/demo")`."""

import inspect
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from mdlm.checkpoint.loading import StoredModel, load_model
from mdlm.checkpoint.model import ModelConfig
from mdlm.config.instantiate import checked
from mdlm.data import Tokenizer, load_tokenizer
from mdlm.diffusion import Blocks, Factorization, WholeRow
from mdlm.errors import Count, Natural, Seed, UserError, did_you_mean
from mdlm.evals.bound import NATS, TOKENS, BoundEstimator
from mdlm.interop.base import bases_of
from mdlm.interop.locate import locate
from mdlm.loss import ChunkedCrossEntropy, Scorer
from mdlm.loss.scorer import autocast
from mdlm.models import Denoiser, Encoder
from mdlm.rows import Rows
from mdlm.sampling import Canvas, Network, Sampler
from mdlm.sampling.network import TOKENS_A_PASS, DecodeRequest

log = logging.getLogger(__name__)

Length = Natural | Literal["auto"] | None
Precision = Literal["fp32", "bf16"]
Messages = Sequence[Mapping[str, Any]]
_LONGEST_SAMPLE = 2**20


class LanguageModel:
    """Generates and scores with a denoiser, and never changes it. Without a tokenizer, text is spaced ids."""

    def __init__(
        self,
        model: Denoiser,
        factorization: Factorization,
        tokenizer: Tokenizer | None,
        context: int,
        dtype: torch.dtype = torch.float32,
        trained_length: int | None = None,
    ) -> None:
        self.model = model
        self.factorization = factorization
        self.tokenizer = tokenizer
        self.context = context
        self.trained_length = trained_length or context  # the longest sequence that the model has denoised
        self.network = Network(model, factorization, context, dtype, tokenizer.stop_ids if tokenizer else ())
        self.mask_id = model.vocabulary.mask_id
        self.vocab_size = model.vocabulary.size
        self.batch_size = max(1, TOKENS_A_PASS // self.trained_length)
        self.is_chat_model = False  # whether its prompts go through the chat template by default
        self.completion_length: int | None = None  # the canvas on which it was post-trained
        self.origin: dict[str, Any] = {}  # the folder, training step and device of loaded weights

    def generate(
        self,
        prompt: str = "",
        length: Length = None,
        seed: Seed = 0,
        sampler: Sampler | None = None,
        truncate: bool = False,
        **sampler_keys: Any,
    ) -> str:
        """Return the continuation alone: at most `length` tokens, by default up to the trained length.

        `sampler_keys`, such as `temperature`, `top_p` or `steps`, override those of `sampler`. A prompt that
        does not fit the context is refused, unless `truncate` lets it lose its start.
        """
        return self.generate_all([prompt], length, seed, sampler, truncate, **sampler_keys)[0]

    def generate_all(
        self,
        prompts: Sequence[str],
        length: Length = None,
        seed: Seed = 0,
        sampler: Sampler | None = None,
        truncate: bool = False,
        **sampler_keys: Any,
    ) -> list[str]:
        """Return a continuation for each prompt. It depends on the seed and its index, not on the others."""
        length, seed = checked(self.generate, {"length": length, "seed": seed}).values()
        sampler = _with_keys(sampler, sampler_keys, self.generate)
        if isinstance(prompts, str) or not all(isinstance(prompt, str) for prompt in prompts):
            raise UserError("generate takes one prompt as a str, and generate_all takes a list of them.")
        canvases = [
            self.canvas(self.encode_prompt(prompt), length, index, truncate)
            for index, prompt in enumerate(prompts)
        ]
        sampler.fill(self.network, canvases, seed, batch_size=self.batch_size)
        return [self.continuation(prompt, canvas) for prompt, canvas in zip(prompts, canvases, strict=True)]

    def chat(
        self,
        messages: Messages,
        length: Length = "auto",
        seed: Seed = 0,
        sampler: Sampler | None = None,
        truncate: bool = False,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **sampler_keys: Any,
    ) -> str:
        """Return the assistant's next turn, as `mdlm sample chat=true` does. The arguments are `generate`'s.

        `tools` and `chat_template_kwargs` go to the chat template, as they do from a training record.
        """
        length, seed = checked(self.generate, {"length": length, "seed": seed}).values()
        sampler = _with_keys(sampler, sampler_keys, self.chat)
        variables = dict(chat_template_kwargs or {})
        if tools:
            variables["tools"] = tools
        canvas = self.chat_canvas(messages, length, 0, truncate, **variables)
        sampler.fill(self.network, [canvas], seed)
        return self.reply(canvas)

    @torch.no_grad()
    def logits(self, ids: Any, t: Any = None, blocks: Any = None) -> Tensor:
        """Map (batch, length) ids to (batch, length, vocab_size) float32 logits. Position i predicts token i.

        `t` and `blocks` are for a network that reads the noise level; `t` changes nothing in any other.
        `t` is (batch,) masking rates, by default the masked share of each sequence's last block. `blocks` numbers
        the positions, (length,), and each sees those of its own and lower numbers; by default all see all.
        An encoder takes the ids as its own tokenizer makes them, with their start and end token.
        """
        tokens = _checked_ids(ids, below=self.model.vocabulary.inputs)
        if isinstance(self.model, Encoder) and blocks is None:
            self.model.check_length(tokens.shape[1] - 2)
            with autocast(self.network.device, self.network.dtype):
                return self.network.logits(
                    self.model.encode(torch.from_numpy(tokens).to(self.network.device))
                )
        self.model.check_length(tokens.shape[1])
        if self.model.reads_time:
            return self._logits_at(tokens, t, blocks)
        if blocks is not None:
            raise UserError("blocks is only for a network that reads the noise level. Leave it out.")
        requests = [DecodeRequest(each, each == self.mask_id, np.arange(len(each))) for each in tokens]
        with autocast(self.network.device, self.network.dtype):
            return self.network.logits(self.network.hidden(requests)).unflatten(0, tokens.shape)

    def _logits_at(self, tokens: np.ndarray, t: Any, blocks: Any) -> Tensor:
        count, length = tokens.shape
        blocks = np.zeros(length) if blocks is None else _array(blocks)
        if blocks.shape != (length,):
            raise UserError(f"blocks must have a number for each of {length} positions, not {blocks.shape}.")
        time = (tokens == self.mask_id)[:, blocks == blocks.max()].mean(axis=1) if t is None else _array(t)
        if time.shape not in ((), (count,)) or not ((time >= 0) & (time <= 1)).all():
            raise UserError(f"t must be a masking rate from 0 to 1, or one for each of {count} sequences.")
        device = self.network.device
        mask = torch.from_numpy(blocks <= blocks[:, None]).to(device).expand(count, 1, -1, -1)
        with autocast(device, self.network.dtype):
            hidden = self.model(torch.from_numpy(tokens).to(device), mask=mask, time=np.resize(time, count))
        return self.network.logits(hidden)

    def nelbo(self, ids: Any, draws: int = 64, seed: int = 0) -> Tensor:
        """Return each sequence's NELBO in nats a token, or an image's in nats a pixel, given its label."""
        image = self.model.vocabulary.image
        tokens = _checked_ids(ids, below=self.model.vocabulary.inputs if image else self.vocab_size)
        loss_mask = (tokens < self.vocab_size) & (tokens != self.mask_id)
        if image and (loss_mask[:, 0].any() or not loss_mask[:, 1:].all()):
            raise UserError(
                "An image's sequence is its label's id, and then its pixels. "
                "Make it with lm.model.vocabulary.image.encode(images, labels)."
            )
        if tokens.shape[1] > self.context:
            raise UserError(
                f"Sequences of {tokens.shape[1]} tokens are longer than the model's context of {self.context}. "
                "Cut them, or score a whole file with mdlm evaluate."
            )
        same_masks = np.zeros(len(tokens), np.int64)  # so that a value does not depend on its place
        tally = self.estimator(draws, seed).tally(Rows(tokens, loss_mask), same_masks, self.batch_size)
        return torch.from_numpy(tally[:, NATS] / tally[:, TOKENS]).float()

    def estimator(self, draws: Count, seed: Seed) -> BoundEstimator:
        draws, seed = checked(self.estimator, {"draws": draws, "seed": seed}).values()
        scorer = Scorer(self.model, ChunkedCrossEntropy(), self.network.dtype)
        byte_lengths = self.tokenizer.byte_lengths if self.tokenizer else None
        return BoundEstimator(scorer, self.factorization, draws, seed, byte_lengths)

    def canvas(
        self, prompt: Sequence[int | None], length: Length = None, index: int = 0, truncate: bool = False
    ) -> Canvas:
        """Return a canvas of the prompt, with None in its gaps, and room for `length` tokens after it."""
        if length == "auto" and truncate:  # a quarter of the context is kept for the answer
            prompt = prompt[-max(1, self.context * 3 // 4) :]
        room = min(self.context - len(prompt), self.trained_length)
        if length == "auto":
            if room < 1:
                raise self._too_long(len(prompt))
            return Canvas(prompt, index, room=room)
        if length is None:  # a long prompt leaves the window as the text grows
            choices = (self.trained_length - len(prompt), room, (self.context + 1) // 2)
            length = next(choice for choice in choices if choice > 0)
        if not 0 <= length <= _LONGEST_SAMPLE:
            raise UserError(f"length={length} is not allowed: it must be from 0 to {_LONGEST_SAMPLE:,}.")
        canvas = Canvas([*prompt, *[None] * length], index)
        first = next(self.network.spans(canvas.masked, None), None)
        if not truncate and (len(prompt) > self.context or (first and first.window.start)):
            raise self._too_long(len(prompt))
        return canvas

    def chat_canvas(
        self, messages: Messages, length: Length, index: int, truncate: bool, /, **variables: Any
    ) -> Canvas:
        """Return a canvas for the assistant's next turn. Without a length, it grows until the answer ends."""
        if isinstance(messages, str | Mapping) or not messages:
            raise UserError('chat takes a list of messages, as in [{"role": "user", "content": "Hello"}].')
        prompt = self.chat_tokenizer().chat_prompt(messages, **variables)
        return self.canvas(prompt, "auto" if length is None else length, index, truncate)

    def chat_tokenizer(self) -> Tokenizer:
        self._require_text()
        if self.tokenizer is None:
            raise UserError("The model has no tokenizer, and so no chat template. Name one with tokenizer=.")
        return self.tokenizer

    def text(self, canvas: Canvas) -> str:
        """Return the text after a filled canvas's last given token."""
        # It is decoded behind the prompt, since some tokenizers drop the space that a text starts with.
        prompt = self.decode(canvas.tokens[: canvas.prompt_length])
        whole = self.decode(canvas.tokens)
        if self.tokenizer and whole.startswith(prompt):
            return whole[len(prompt) :]
        return self.decode(canvas.tokens[canvas.prompt_length :])

    def continuation(self, prompt: str, canvas: Canvas) -> str:
        """Return the text that follows `prompt`, on a canvas that was made from `encode_prompt(prompt)`."""
        text = self.text(canvas)
        return text.removeprefix(" ") if self._leaves_space(prompt) else text

    def reply(self, canvas: Canvas) -> str:
        """Return the answer on a filled canvas of chat, without the template's markup."""
        return self.chat_tokenizer().reply(self.text(canvas))

    def encode(self, text: str, is_start: bool = True) -> list[int]:
        """Return the ids of `text`, which at the start of a document follow the tokenizer's start token."""
        self._require_text()
        if any("\ud800" <= character <= "\udfff" for character in text):
            raise UserError(f"The prompt {text[:40]!a} is not valid Unicode. Pass it as UTF-8.")
        if self.tokenizer and is_start:
            return self.tokenizer.start_ids + self.tokenizer.encode(text)
        if self.tokenizer:
            return self.tokenizer.encode_after(text)
        if not all(word.isdecimal() and int(word) < self.vocab_size for word in text.split()):
            raise UserError(
                f"The model has no tokenizer, so it cannot read {text[:40]!r}. Name one with tokenizer=, "
                f"or write the prompt as ids below {self.vocab_size} with spaces between them."
            )
        return [int(word) for word in text.split()]

    def encode_prompt(self, text: str, is_start: bool = True) -> list[int]:
        """Encode text that a generated token will follow."""
        return self.encode(text[:-1] if self._leaves_space(text) else text, is_start)

    def encode_gaps(self, text: str, gap: str) -> list[int | None]:
        """Encode text in which each `gap` stands for one missing token, which becomes None."""
        *parts, last = text.split(gap)
        if not parts:
            raise UserError(f"The prompt {text[:40]!r} has no {gap!r} to fill. Mark a gap, or drop gap=.")
        template: list[int | None] = []
        for part in parts:
            template += [*self.encode_prompt(part, is_start=not template), None]
        return [*template, *self.encode(last, is_start=False)]

    def decode(self, ids: Sequence[int] | np.ndarray) -> str:
        return self.tokenizer.decode(ids) if self.tokenizer else " ".join(map(str, ids))

    def _leaves_space(self, prompt: str) -> bool:
        """Return whether the prompt's last space is left to the next word's token, which brings its own."""
        return prompt.endswith(" ") and self.tokenizer is not None and self.tokenizer.words_carry_space

    def _require_text(self) -> None:
        if self.model.vocabulary.image:
            raise UserError("This is a model of images, and writes no text. Draw with mdlm.sampling.Painter.")

    def _too_long(self, prompt_length: int) -> UserError:
        room = self.context - prompt_length
        fixes = f"Shorten it, set length={room} or less" if room > 0 else "Shorten it"
        return UserError(
            f"The model sees {self.context:,} tokens at a time, so a prompt of {prompt_length:,} would lose its "
            f"start. {fixes}, or allow that with truncate=true."
        )


def _with_keys(sampler: Sampler | None, keys: Mapping[str, Any], method: Callable[..., Any]) -> Sampler:
    """Return the sampler with other values for its own keys and its pace's, checked as a config's are."""
    sampler = sampler or Sampler()
    if not hasattr(sampler, "fill"):
        raise UserError(f"sampler={sampler} must be an object: mdlm.sampling.Sampler(temperature=0.8).")
    if not keys:
        return sampler
    own = {name: value for name, value in keys.items() if name in vars(sampler)}
    sampler = replace(sampler, **checked(type(sampler), own))
    pace: Any = sampler.pace
    of_pace = {name: value for name, value in keys.items() if name not in own}
    for name in of_pace:
        if name in ("steps", "threshold", "cap", "rescale") and name not in vars(pace):
            raise UserError(f"{name}= is not a key of the pace {pace}. Drop it, or pass another pace=.")
        if name not in vars(pace):
            known = {*vars(sampler), *vars(pace), *inspect.signature(method).parameters} - {"sampler_keys"}
            raise UserError(f"Unknown key {name}. {did_you_mean(name, known)}")
    return replace(sampler, pace=replace(pace, **checked(type(pace), of_pace))) if of_pace else sampler


def _checked_ids(ids: Any, below: int) -> np.ndarray:
    tokens = _array(ids)
    if tokens.ndim != 2 or not tokens.size or tokens.dtype.kind not in "iu":
        raise UserError(f"ids must be integers of shape (batch, length), not {tokens.dtype} {tokens.shape}.")
    if tokens.min() < 0 or tokens.max() >= below:
        raise UserError(f"ids must lie in 0 to {below - 1}, and these span {tokens.min()} to {tokens.max()}.")
    return tokens.astype(np.int64)


def _array(values: Any) -> np.ndarray:
    try:
        return np.asarray(values.detach().cpu() if isinstance(values, Tensor) else values)
    except ValueError:
        raise UserError("The sequences differ in length. Pass them one at a time.") from None


def load(
    checkpoint: str | Path,
    device: str | torch.device = "auto",
    trust_code: bool = False,
    precision: Precision = "fp32",
    tokenizer: str | None = None,
    attention: Count | Literal["full"] | None = None,
) -> LanguageModel:
    """Open a run folder, a checkpoint's folder, a model's folder, a Hub repo or a TorchDiff checkpoint.

    `trust_code` lets its config.json name classes from outside this package. `tokenizer` is for a model that
    was trained on bare token shards. `attention` is "full" or a block size, for a model whose files do not say.
    """
    keys = {
        "checkpoint": checkpoint,
        "trust_code": trust_code,
        "precision": precision,
        "attention": attention,
    }
    checkpoint, trust_code, precision, attention = checked(load, keys).values()
    target = _usable_device(device)
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    folder = locate(checkpoint)
    stored = load_model(folder, target, trust_code, bases_of(folder), dtype)
    config = ModelConfig.read(folder)
    factorization = _factorization(stored, config, attention)
    if stored.model.load_warning:
        log.warning(f"{checkpoint} {stored.model.load_warning}")
    chosen = stored.tokenizer if tokenizer is None else _fitting_tokenizer(tokenizer, stored)
    lm = LanguageModel(stored.model, factorization, chosen, stored.context, dtype, stored.trained_length)
    lm.is_chat_model = config.expects_chat(chosen)
    lm.completion_length = config.completion_length
    lm.origin = {"folder": folder.resolve(), "step": stored.step, "device": str(target)}
    return lm


def _factorization(stored: StoredModel, config: ModelConfig, attention: int | str | None) -> Factorization:
    if attention is not None:
        named = Blocks(attention) if isinstance(attention, int) else WholeRow()
        stored.model.check_factorization(named)
        return named
    original = config.original or {}
    if str(original.get("model_type")).startswith("a2d") and not config.step and "block_size" not in original:
        size = config.factorization.get("block_size", "full")
        log.warning(f"This model's files do not say how it attends, so attention={size} is assumed.")
    return stored.factorization


def _fitting_tokenizer(name: str, stored: StoredModel) -> Tokenizer:
    tokenizer = load_tokenizer(name)
    if stored.tokenizer and not tokenizer.same_ids(stored.tokenizer):
        raise UserError(f"tokenizer={name} is not the one that is stored with the model. Leave the key out.")
    size = stored.model.vocabulary.size
    sizes = f"tokenizer={name} has {tokenizer.vocab_size:,} ids, and the model has {size:,}."
    if tokenizer.vocab_size > size:
        raise UserError(f"{sizes} Name the tokenizer that its training data was made with.")
    if size > 1.1 * tokenizer.vocab_size:  # more than the usual padding of a vocabulary
        log.warning(f"{sizes} Unless its training data was made with that one, results mean nothing.")
    return tokenizer


def _usable_device(name: str | torch.device) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        probe = torch.zeros(1, device=name)
        probe.item()  # the meta device holds no values
        return probe.device
    except (RuntimeError, AssertionError, ImportError) as error:  # which one depends on how torch was built
        cause = str(error).split(". ")[0].splitlines()[0]
        raise UserError(f"device={name} cannot be used: {cause}. Set device=auto or device=cpu.") from None
