"""Prompts and preference pairs as a corpus. They are held in memory, and a task draws them whole."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from mdlm.data.cache import digest
from mdlm.data.corpus import VALIDATION, Corpus
from mdlm.data.files import Files
from mdlm.data.prompts import Prompt
from mdlm.data.source import Shuffled, Source
from mdlm.data.tokenizer import Tokenizer
from mdlm.errors import UserError
from mdlm.rows import Rows

PROMPTS = "prompts"
DEFAULT_LENGTH = 256  # of a completion
_MOST_HELD_OUT = 1000  # prompts

ReadRecord = Callable[..., Prompt]  # takes a record, its place and `tokenizer`


@dataclass(eq=False)
class PromptSource(Source):
    prompts: Sequence[Prompt]
    length: int = 0  # of the completion that follows each prompt; 0 for pairs, which bring their answers
    repeats: int = 1  # each prompt comes this often in a row

    def __post_init__(self) -> None:
        self._prompt_lengths = np.array([len(prompt.ids) for prompt in self.prompts], np.int64)
        answers = np.array(
            [max(map(len, each.answers), default=self.length) for each in self.prompts], np.int64
        )
        self._lengths = self._prompt_lengths + answers
        self.is_chat = any(prompt.is_chat for prompt in self.prompts)
        self.tokens = int(self._lengths.sum())
        self.longest = int(self._lengths.max(initial=0))

    def count(self, seq_len: int) -> int:
        return len(self.prompts)

    def ordered(self, indices: np.ndarray, seq_len: int) -> Rows:
        """Return each prompt with its chosen answer, or with as many zeros as its completion will have tokens."""
        tokens = np.zeros((len(indices), seq_len), np.int64)
        loss_mask, is_padding = np.zeros((2, *tokens.shape), bool)
        for row, index in enumerate(indices):
            prompt = self.prompts[index]
            ids = (prompt.ids + (prompt.answers[0] if prompt.answers else [0] * self.length))[:seq_len]
            tokens[row, : len(ids)] = ids
            loss_mask[row, len(prompt.ids) : len(ids)] = True
            is_padding[row, len(ids) :] = True
        return Rows(tokens, loss_mask, is_padding.astype(np.int64))

    def usable(self, seq_len: int) -> np.ndarray:
        """Return the numbers of the prompts that leave room for an answer."""
        return np.flatnonzero(self._prompt_lengths < seq_len)

    def shuffled(self, name: str, seed: int, lengths: Sequence[int]) -> Shuffled:
        self.check_fits(max(lengths))
        usable = self.usable(max(lengths))
        return _ShuffledPrompts(self, name, seed, len(usable), usable)

    def check_fits(self, seq_len: int) -> None:
        if self.length and self.longest > seq_len:
            place = self.prompts[int(self._lengths.argmax())].place
            raise UserError(
                f"{place}: the prompt and a completion of {self.length:,} take {self.longest:,} tokens, and a "
                f"sequence has {seq_len:,}. Lower task.length, raise trainer.seq_len, or remove the longest prompts."
            )
        if self.prompts and not len(self.usable(seq_len)):
            raise UserError(
                f"No prompt leaves room for an answer in {seq_len:,} tokens. Raise trainer.seq_len."
            )

    def remark(self, seq_len: int) -> str | None:
        lost = len(self.prompts) - len(self.usable(seq_len))
        cut = int(np.sum(self._lengths > seq_len)) - lost
        return (
            f"{cut:,} of {len(self.prompts):,} pairs are cut and {lost:,} are left out"
            if cut or lost
            else None
        )


@dataclass(eq=False)
class _ShuffledPrompts(Shuffled):
    usable: np.ndarray

    def sequences_per_epoch(self, seq_len: int) -> int:
        return self.size * self.source.repeats

    def indices(self, cursor: int, offsets: Sequence[int]) -> np.ndarray:
        return self.usable[
            super().indices(0, [(cursor + offset) // self.source.repeats for offset in offsets])
        ]


def open_prompts(
    files: Files, inherited: Tokenizer | None, download: bool, read: ReadRecord
) -> tuple[Corpus, list[Prompt], list[Prompt]]:
    """Return a corpus that still lacks its sources, the prompts to train on, and those that are held out."""
    corpus, training, validation = files.open_records(inherited, download, read)
    notes = list(corpus.notes)
    if corpus.tokenizer and not training:  # a dry run that may not download
        training = [Prompt([0] * 128 + [number], answers=([0] * 128, [1] * 128)) for number in range(64)]
    if ties := sum(map(_is_tie, [*training, *validation])):
        notes.append(f"Left out: {ties:,} pairs whose two answers are the same")
    training, validation = ([each for each in part if not _is_tie(each)] for part in (training, validation))
    if not validation:
        distinct = list({tuple(prompt.ids): prompt for prompt in training}.values())
        count = min(max(1, round(files.val_fraction * len(distinct))), _MOST_HELD_OUT, len(distinct) - 1)
        validation = distinct[len(distinct) - count :]
        held_out = set(map(id, validation))
        training = [prompt for prompt in training if id(prompt) not in held_out]
    seen = set() if files.allow_overlap else {tuple(prompt.ids) for prompt in validation}
    kept = [prompt for prompt in training if tuple(prompt.ids) not in seen]
    if len(kept) < len(training):
        notes.append(f"Left out: {len(training) - len(kept):,} records whose prompt is also held out")
    if not kept:
        raise UserError(f"data.path={files.path} has nothing to train on. {'. '.join(notes)}")
    return replace(corpus, notes=tuple(notes)), kept, validation


def passages(source: Source, length: int, most: int) -> list[Prompt]:
    """Return evenly spread passages of plain text as prompts, of 1 to `length` tokens."""
    available = source.count(length)
    count = min(available, most)
    rows = source.ordered(np.arange(count) * available // max(count, 1), length)
    return [
        Prompt(tokens[: 1 + number * 7919 % length].tolist()) for number, tokens in enumerate(rows.tokens)
    ]


def with_prompts(
    corpus: Corpus, training: list[Prompt], validation: list[Prompt], length: int = 0, repeats: int = 1
) -> Corpus:
    contents = {}
    for name, prompts in (PROMPTS, training), (VALIDATION, validation):
        contents[name] = (
            f"{len(prompts):,} prompts with completions of {length:,}"
            if length
            else f"{len(prompts):,} pairs"
        )
    is_chat = training[0].is_chat
    return replace(
        corpus,
        sources={PROMPTS: PromptSource(training, length, repeats)},
        weights={PROMPTS: 1.0},
        validation=PromptSource(validation, length),
        fingerprint=digest([(each.ids, each.answers, each.columns) for each in training], corpus.vocabulary),
        contents=contents,
        notes=(*corpus.notes, f"Prompts {'go' if is_chat else 'do not go'} through the chat template"),
    )


def completion_length(prompts: Sequence[Prompt], context: int, key: str) -> int:
    """Return the default length of a completion: what the context leaves after the longest prompt, up to 256."""
    longest = max(prompts, key=lambda prompt: len(prompt.ids))
    if len(longest.ids) >= context:
        raise UserError(
            f"{longest.place}: the prompt has {len(longest.ids):,} tokens, and fills the model's context of "
            f"{context:,}. Remove the longest prompts, or set {key}."
        )
    return min(DEFAULT_LENGTH, context - len(longest.ids))


def _is_tie(prompt: Prompt) -> bool:
    return bool(prompt.answers) and prompt.answers[0] == prompt.answers[1]
