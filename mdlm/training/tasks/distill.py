"""Distillation to few forward passes, by certainty forcing (dParallel, arXiv 2509.26488).

The teacher completes each prompt a token at a time. The student learns that completion from every stage of its
unmasking, and to be sure of the tokens that it has right, so that a threshold sampler reveals many at once.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from mdlm.batch import Batch
from mdlm.checkpoint.model import ModelConfig
from mdlm.core import rng
from mdlm.core.callback import Step
from mdlm.data import Corpus, Files, Tokenizer
from mdlm.data.prompt_source import DEFAULT_LENGTH, completion_length, passages, with_prompts
from mdlm.data.prompts import Prompt, read_prompt
from mdlm.data.source import Joined
from mdlm.diffusion.estimators import Completion, Views
from mdlm.errors import Count, NonNegative
from mdlm.evals.rollouts import Rollout
from mdlm.loss import Loss
from mdlm.parallel.model import ParallelModel
from mdlm.sampling import Confidence, Sampler, Threshold
from mdlm.training import scaling
from mdlm.training.loader import BatchLoader
from mdlm.training.tasks.post_training import Chat, PostTraining, prompt_source
from mdlm.training.tasks.task import StepOutput
from mdlm.training.tasks.view_batches import ViewBatches

if TYPE_CHECKING:
    from mdlm.training.trainer import Trainer

_ENTROPY_TEMPERATURE = 0.5
_THRESHOLD = 0.9  # that of sampler=threshold
_MOST_PASSAGES = 2**16


@dataclass(frozen=True)
class CertaintyForcing(Loss):
    """The cross-entropy, plus the entropy of each prediction that is right already."""

    weight: float

    def __call__(self, logits: Tensor, targets: Tensor) -> Tensor:
        log_probs = (logits / _ENTROPY_TEMPERATURE).log_softmax(-1)
        entropy = -(log_probs.exp() * log_probs).sum(-1)
        is_right = logits.argmax(-1) == targets
        return F.cross_entropy(logits, targets, reduction="none") + self.weight * is_right * entropy


class Distill(PostTraining):
    """conf/task/distill.yaml explains the arguments."""

    generates = True

    def __init__(
        self, length: Count | Literal["auto"], block_size: Count, entropy_weight: NonNegative, chat: Chat
    ) -> None:
        self.length = length
        self.block_size = block_size
        self.loss = CertaintyForcing(entropy_weight)
        self.chat = chat

    def open_data(
        self, data: Any, tokenizer: Tokenizer | None, start: ModelConfig | None, download: bool
    ) -> Corpus:
        length = None if self.length == "auto" else self.length
        if start and isinstance(data, Files) and (download or data.is_at_hand) and data.holds_plain_text():
            context = start.trained_length or start.context
            length = length or min(DEFAULT_LENGTH, context // 2)
            corpus = data.open(tokenizer, download)
            longest = min(max(context - length, 1), DEFAULT_LENGTH)
            training = passages(Joined(list(corpus.sources.values())), longest, _MOST_PASSAGES)
            return with_prompts(corpus, training, passages(corpus.validation, longest, 1000), length)
        corpus, training, validation = self.read_prompts(data, tokenizer, start, download, read_prompt)
        assert start
        length = (
            length
            or start.completion_length
            or completion_length([*training, *validation], start.context, "task.length")
        )
        return with_prompts(corpus, training, validation, length)

    def prepare(self, loader: BatchLoader, step: int) -> list[Batch]:
        first, prompts = self.own_prompts(step)
        rollouts = self._teach(prompts, loader.seed, first)
        views = [self._views(rollout.completion, number) for number, rollout in enumerate(rollouts, first)]
        self.sums = {"loss": 0.0, "count": sum(each.weights.sum() for each in views)}
        return ViewBatches.of(views, loader).batches

    def step(self, model: ParallelModel, batches: Sequence[Batch]) -> StepOutput:
        output = super().step(model, batches)
        return replace(output, loss=torch.cat(output.token_losses).sum())

    def validate(self, step: Step, trainer: "Trainer") -> None:
        """Compare the student under a threshold sampler with the teacher."""
        first, prompts = self.own_held_out()
        with trainer.meter.paused():
            taught = self._teach(prompts, seed=0, first=first)
        sampler = replace(self._teachers_sampler(), pace=Threshold(_THRESHOLD), order=Confidence())
        with trainer.inference():
            rollouts = self.roll_out(self.run.model, sampler, prompts, seed=0, first=first)
        figures = [
            (own.ids == theirs.ids, own.drawn, own.passes)
            for own, theirs in zip(rollouts, taught, strict=True)
        ]
        agreement, drawn, passes = np.mean(self.gather(figures), axis=0).tolist()
        step.metrics.update({"val/agreement": agreement, "val/tokens_per_pass": drawn / passes})
        self.show(step, rollouts, teacher=[rollout.text for rollout in taught])

    def fine_tuning_lr(self, width: int) -> float:
        return scaling.fine_tuning_lr(width)

    def passes(self, corpus: Corpus) -> tuple[int, int]:
        return 2, prompt_source(corpus).length

    def _teachers_sampler(self) -> Sampler:
        """A record's prompt gets the likeliest answer. In plain text that would repeat itself, so it is drawn."""
        if self.source.prompts[0].place:
            return Sampler(order=Confidence(), temperature=0, block_size=self.block_size)
        return Sampler(block_size=self.block_size)

    def _teach(self, prompts: list[Prompt], seed: int, first: int) -> list[Rollout]:
        with self.reference() as teacher:
            return self.roll_out(teacher, self._teachers_sampler(), prompts, seed, first)

    def _views(self, completion: Completion, number: int) -> Views:
        """Mask one block of the completion in two complementary parts, and all after it. The block is scored."""
        random = rng.generator(self.run.loader.seed, "views", number)
        drawn = np.flatnonzero(completion.drawn)
        start = self.block_size * random.integers(-(-len(drawn) // self.block_size))
        block = drawn[start : start + self.block_size]
        weights = np.zeros((2, len(completion.tokens)))
        halves = np.split(random.permutation(block), [random.integers(len(block) + 1)])
        for view, half in zip(weights, halves, strict=True):
            view[half] = 1
        later = (np.arange(len(completion.tokens)) > block[-1]) | completion.never_drawn
        return Views(completion.tokens, (weights > 0) | later, weights)
