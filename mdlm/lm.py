"""A trained model in Python: `mdlm.load("runs/demo")`."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from mdlm.checkpoint.model import StoredModel, load_model
from mdlm.config.instantiate import checked
from mdlm.data import Tokenizer, load_tokenizer
from mdlm.diffusion import Factorization
from mdlm.errors import Count, Natural, Seed, UserError
from mdlm.evals.bound import NATS, TOKENS, BoundEstimator
from mdlm.interop.locate import locate
from mdlm.loss import ChunkedCrossEntropy, Scorer
from mdlm.loss.scorer import autocast
from mdlm.models import Denoiser
from mdlm.rows import Rows
from mdlm.sampling import Canvas, Network, Sampler
from mdlm.sampling.network import TOKENS_A_PASS, DecodeRequest

log = logging.getLogger(__name__)

Length = Natural | Literal["auto"] | None
Precision = Literal["fp32", "bf16"]
_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
_LONGEST_SAMPLE = 2**20


class LanguageModel:
    """It changes nothing in `model`. Without a tokenizer, text is ids with spaces between them."""

    def __init__(
        self,
        model: Denoiser,
        factorization: Factorization,
        tokenizer: Tokenizer | None,
        context: int,
        dtype: torch.dtype = torch.float32,
        trained_length: int | None = None,
    ) -> None:
        """`trained_length`, by default the context, is the longest sequence that the model has denoised."""
        self.model, self.factorization = model, factorization
        self.tokenizer, self.context = tokenizer, context
        self.trained_length = trained_length or context
        self.network = Network(model, factorization, context, dtype, tokenizer.stop_ids if tokenizer else ())
        self.mask_id, self.vocab_size = model.vocabulary.mask_id, model.vocabulary.size
        self.batch_size = max(1, TOKENS_A_PASS // self.trained_length)
        self.origin: dict[str, Any] = {}  # the folder, training step and device of loaded weights

    @torch.no_grad()
    def logits(self, ids: Any, t: Any = None, blocks: Any = None) -> Tensor:
        """(batch, length) to (batch, length, vocab_size) in float32. Position i predicts token i.

        `t` and `blocks` are for a network that reads the noise level; `t` changes nothing in any other.
        `t` is (batch,) masking rates, by default the masked share of each row's last block. `blocks` numbers
        the positions, (length,), and each sees those of its own and lower numbers; by default all see all.
        """
        tokens = self._checked(ids, below=self.model.vocabulary.inputs)
        self.model.check_length(tokens.shape[1])
        if self.model.reads_time:
            return self._logits_at(tokens, t, blocks)
        if blocks is not None:
            raise UserError("blocks is only for a network that reads the noise level. Leave it out.")
        length = tokens.shape[1]
        feeds = [
            DecodeRequest(0, row, row == self.mask_id, range(length), np.arange(length)) for row in tokens
        ]
        with autocast(self.network.device, self.network.dtype):
            return self.network.logits(self.network.hidden(feeds)).unflatten(0, tokens.shape)

    def _logits_at(self, tokens: np.ndarray, t: Any, blocks: Any) -> Tensor:
        device, (rows, length) = self.network.device, tokens.shape
        turns = np.zeros(length) if blocks is None else _array(blocks)
        if turns.shape != (length,):
            raise UserError(
                f"blocks must have a number for each of the {length} positions, not {turns.shape}."
            )
        time = (tokens == self.mask_id)[:, turns == turns.max()].mean(axis=1) if t is None else _array(t)
        if time.shape not in ((), (rows,)) or not ((time >= 0) & (time <= 1)).all():
            raise UserError(f"t must be a masking rate from 0 to 1, or one for each of the {rows} rows.")
        sees = torch.from_numpy(turns <= turns[:, None]).to(device).expand(rows, 1, -1, -1)
        with autocast(device, self.network.dtype):
            hidden = self.model(torch.from_numpy(tokens).to(device), mask=sees, time=np.resize(time, rows))
        return self.network.logits(hidden)

    def nelbo(self, ids: Any, draws: int = 64, seed: int = 0) -> Tensor:
        """(batch,) nats a token: in expectation, an upper bound on each row's negative log-likelihood.

        An image's is in nats a pixel, given its label.
        """
        image = self.model.vocabulary.image
        tokens = self._checked(ids, below=self.model.vocabulary.inputs if image else self.vocab_size)
        loss_mask = (tokens < self.vocab_size) & (tokens != self.mask_id)
        if image and (loss_mask[:, 0].any() or not loss_mask[:, 1:].all()):
            raise UserError(
                "A row of an image is its label's id, and then its pixels. "
                "Make it with lm.model.vocabulary.image.encode(images, labels)."
            )
        if tokens.shape[1] > self.context:
            raise UserError(
                f"Rows of {tokens.shape[1]} tokens are longer than the model's context of {self.context}. "
                "Cut them, or score a whole file with mdlm evaluate."
            )
        rows = Rows(tokens, loss_mask)
        same_masks = np.zeros(len(rows), np.int64)  # so that a row's value does not depend on its place
        tally = self.estimator(draws, seed).tally(rows, same_masks, self.batch_size)
        return torch.from_numpy(tally[:, NATS] / tally[:, TOKENS]).float()

    def estimator(self, draws: Count, seed: Seed) -> BoundEstimator:
        draws, seed = checked(self.estimator, {"draws": draws, "seed": seed}).values()
        scorer = Scorer(self.model, ChunkedCrossEntropy(), self.network.dtype)
        byte_lengths = self.tokenizer.byte_lengths if self.tokenizer else None
        return BoundEstimator(scorer, self.factorization, draws, seed, byte_lengths)

    def generate(
        self,
        prompt: str = "",
        length: Length = None,
        seed: int = 0,
        sampler: Sampler | None = None,
        truncate: bool = False,
    ) -> str:
        """Return the continuation alone: at most `length` tokens, by default as many as the model was trained on.

        A prompt that does not fit the context is refused, unless `truncate` lets it lose its start.
        """
        return self.generate_all([prompt], length, seed, sampler, truncate)[0]

    def generate_all(
        self,
        prompts: Sequence[str],
        length: Length = None,
        seed: Seed = 0,
        sampler: Sampler | None = None,
        truncate: bool = False,
    ) -> list[str]:
        """A continuation for each prompt, which depends on the seed and its index, not on the others."""
        length, seed = checked(self.generate_all, {"length": length, "seed": seed}).values()
        if isinstance(prompts, str) or not all(isinstance(prompt, str) for prompt in prompts):
            raise UserError("generate takes one prompt as a str, and generate_all takes a list of them.")
        canvases = [
            self.canvas(self.encode(self.before_word(prompt)), length, index, truncate)
            for index, prompt in enumerate(prompts)
        ]
        self._fill(canvases, seed, sampler)
        return [self.continuation(prompt, canvas) for prompt, canvas in zip(prompts, canvases, strict=True)]

    def chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        length: Length = "auto",
        seed: Seed = 0,
        sampler: Sampler | None = None,
        truncate: bool = False,
        **variables: Any,
    ) -> str:
        """Return the assistant's next turn. `variables`, such as `tools`, go to the chat template."""
        length, seed = checked(self.generate_all, {"length": length, "seed": seed}).values()
        if self.tokenizer is None:
            raise UserError("Chat needs a tokenizer, and the model has none. Name one with tokenizer=.")
        canvas = self.canvas(self.tokenizer.chat_prompt(messages, **variables), length, truncate=truncate)
        self._fill([canvas], seed, sampler)
        return self.reply(canvas)

    def canvas(
        self, prompt: Sequence[int | None], length: Length = None, index: int = 0, truncate: bool = False
    ) -> Canvas:
        """Return the prompt, with None in its gaps, and room for `length` tokens after it."""
        if length == "auto":
            if truncate:  # a quarter of the context is kept for the answer
                prompt = prompt[-max(1, self.context * 3 // 4) :]
            if len(prompt) >= self.context:
                raise self._too_long(len(prompt))
            return Canvas(prompt, index, room=min(self.context - len(prompt), self.trained_length))
        if length is None:  # a long prompt leaves the window as the text grows
            rooms = (self.trained_length - len(prompt), min(self.context - len(prompt), self.trained_length))
            length = next((room for room in rooms if room > 0), (self.context + 1) // 2)
        if not 0 <= length <= _LONGEST_SAMPLE:
            raise UserError(f"length={length} is not allowed: it must be from 0 to {_LONGEST_SAMPLE:,}.")
        canvas = Canvas([*prompt, *[None] * length], index)
        first = next(self.network.spans(canvas.masked, None), None)
        if not truncate and (len(prompt) > self.context or (first and first.window.start)):
            raise self._too_long(len(prompt))
        return canvas

    def _too_long(self, prompt_length: int) -> UserError:
        room = self.context - prompt_length
        return UserError(
            f"The model sees {self.context:,} tokens at a time, so a prompt of {prompt_length:,} would lose its "
            f"start. Shorten it, {f'set length={room} or less, ' if room > 0 else ''}or allow that with truncate=true."
        )

    def _fill(self, canvases: Sequence[Canvas], seed: int, sampler: Sampler | None) -> None:
        if not hasattr(sampler := sampler or Sampler(), "fill"):
            raise UserError(f"sampler={sampler} must be an object: mdlm.sampling.Sampler(temperature=0.8).")
        for start in range(0, len(canvases), self.batch_size):
            sampler.fill(self.network, canvases[start : start + self.batch_size], seed)

    def before_word(self, text: str) -> str:
        """Return text that a generated word follows, less a last space if the word's own token will bring one."""
        is_spaced = text.endswith(" ") and self.tokenizer and self.tokenizer.words_carry_space
        return text[:-1] if is_spaced else text

    def continuation(self, prompt: str, canvas: Canvas) -> str:
        """Return the text that follows `prompt`, for a canvas that was made from `before_word(prompt)`."""
        return self.text(canvas).removeprefix(prompt[len(self.before_word(prompt)) :])

    def reply(self, canvas: Canvas) -> str:
        """Return the answer on a filled canvas of chat."""
        assert self.tokenizer
        return self.tokenizer.reply(self.text(canvas))

    def text(self, canvas: Canvas) -> str:
        """A filled canvas's continuation."""
        # Decoded behind the prompt, since some tokenizers drop the space that a text starts with.
        prompt, whole = self.decode(canvas.tokens[: canvas.prompt_length]), self.decode(canvas.tokens)
        if self.tokenizer and whole.startswith(prompt):
            return whole[len(prompt) :]
        return self.decode(canvas.tokens[canvas.prompt_length :])

    def encode(self, text: str, is_start: bool = True) -> list[int]:
        """Return the ids of `text`, which at the start of a document follow the tokenizer's start token."""
        if self.model.vocabulary.image:
            raise UserError("This is a model of images, and writes no text. Draw with mdlm.sampling.Painter.")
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

    def decode(self, ids: Sequence[int] | np.ndarray) -> str:
        return self.tokenizer.decode(ids) if self.tokenizer else " ".join(map(str, ids))

    def _checked(self, ids: Any, below: int) -> np.ndarray:
        tokens = _array(ids)
        if tokens.ndim != 2 or not tokens.size or tokens.dtype.kind not in "iu":
            raise UserError(
                f"ids must be integers of shape (batch, length), not {tokens.dtype} {tokens.shape}."
            )
        if tokens.min() < 0 or tokens.max() >= below:
            raise UserError(
                f"ids must lie in 0 to {below - 1}, and these span {tokens.min()} to {tokens.max()}."
            )
        return tokens.astype(np.int64)


def _array(values: Any) -> np.ndarray:
    try:
        return np.asarray(values.detach().cpu() if isinstance(values, Tensor) else values)
    except ValueError:
        raise UserError("The rows differ in length. Pass rows of one length, or one row at a time.") from None


def load(
    checkpoint: str | Path,
    device: str | torch.device = "auto",
    trust_code: bool = False,
    precision: Precision = "fp32",
    tokenizer: str | None = None,
) -> LanguageModel:
    """Open a run folder, a checkpoint's folder, a model's folder, a Hub repo or a TorchDiff checkpoint.

    `trust_code` lets its config.json name classes from outside this package. `tokenizer` is for a model that
    was trained on bare token shards.
    """
    keys = {"checkpoint": checkpoint, "trust_code": trust_code, "precision": precision}
    checkpoint, trust_code, precision = checked(load, keys).values()
    target, folder = usable_device(device), locate(checkpoint)
    stored = load_model(folder, target, trust_code)
    if stored.model.load_warning:
        log.warning(f"{checkpoint} {stored.model.load_warning}")
    words = stored.tokenizer if tokenizer is None else _fitting_tokenizer(tokenizer, stored)
    lm = LanguageModel(
        stored.model, stored.factorization, words, stored.context, _DTYPES[precision], stored.trained_length
    )
    lm.origin = {"folder": folder.resolve(), "step": stored.step, "device": str(target)}
    return lm


def _fitting_tokenizer(name: str, stored: StoredModel) -> Tokenizer:
    named, size = load_tokenizer(name), stored.model.vocabulary.size
    if stored.tokenizer and not named.same_ids(stored.tokenizer):
        raise UserError(
            f"tokenizer={name} is not the model's own, which is stored with it. Leave the key out."
        )
    sizes = f"tokenizer={name} has {named.vocab_size:,} ids, and the model has {size:,}."
    if named.vocab_size > size:
        raise UserError(f"{sizes} Name the tokenizer that its training data was made with.")
    if size > 1.1 * named.vocab_size:  # more than the usual padding of a vocabulary
        log.warning(
            f"{sizes} Unless its training data was made with that tokenizer, the results mean nothing."
        )
    return named


def usable_device(name: str | torch.device) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        probe = torch.zeros(1, device=name)
        probe.item()  # the meta device holds no values
        return probe.device
    except (RuntimeError, AssertionError, ImportError) as error:  # which one depends on how torch was built
        cause = str(error).split(". ")[0].splitlines()[0]
        raise UserError(f"device={name} cannot be used: {cause}. Set device=auto or device=cpu.") from None
