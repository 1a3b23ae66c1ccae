"""What GRPO, DPO and distillation share.

Their losses are functions of whole sequences' log-probabilities, so each has the gradient of a weighted cross-entropy.
`prepare` generates and scores without gradients to find the weights, and `step` is then an ordinary backward pass.
"""

import functools
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch

from mdlm.batch import Batch
from mdlm.checkpoint.model import ModelConfig
from mdlm.core.callback import Callback, Step
from mdlm.data import Corpus, Files, Tokenizer
from mdlm.data.prompt_source import PROMPTS, PromptSource, open_prompts
from mdlm.data.prompts import Prompt
from mdlm.diffusion.estimators import Views
from mdlm.errors import UserError
from mdlm.evals.rollouts import Rollout, roll_out
from mdlm.lm import LanguageModel
from mdlm.models import lora
from mdlm.parallel.model import ParallelModel
from mdlm.sampling import Sampler
from mdlm.sampling.network import TOKENS_A_PASS
from mdlm.training import scaling
from mdlm.training.loader import BatchLoader
from mdlm.training.tasks.task import StepOutput, Task, TaskContext
from mdlm.training.tasks.view_batches import make_batch, micro_batch_size

if TYPE_CHECKING:
    from mdlm.training.trainer import Trainer

Chat = bool | Literal["auto"]  # `resolve` replaces auto
_SHOWN = 8  # completions in a table


class PostTraining(Task):
    steps_ahead = 0
    needs_base = True
    fits_data = False  # it is meant to make some completions very unlikely
    chat: Chat

    def setup(self, run: TaskContext) -> None:
        self.run = run
        self.world = run.model.world
        self.source = prompt_source(run.loader.stream.corpus)
        # Under an adapter, the reference is the same model with the adapter turned off.
        self.base = run.model if lora.factor_names(run.model.plain) else run.load_base()
        self.sums = {"loss": 0.0, "count": 0.0}  # of this rank's sequences in the step that is prepared

    def step(self, model: ParallelModel, batches: Sequence[Batch]) -> StepOutput:
        token_losses = model.backward(batches)
        values = torch.tensor(list(self.sums.values()), dtype=torch.float32).to(self.world.device)
        sums = dict(zip(self.sums, values, strict=True))
        return StepOutput(sums.pop("loss"), sums.pop("count"), token_losses, sums)

    @abstractmethod
    def validate(self, step: Step, trainer: "Trainer") -> None:
        """Add metrics of the held-out prompts to `step`."""

    def callbacks(self) -> list[Callback]:
        return [_Validate(self)] if self.run.loader.stream.corpus.validation.tokens else []

    def fine_tuning_lr(self, width: int) -> float:
        return scaling.post_training_lr(width)

    def planned_batches(self, loader: BatchLoader, step: int) -> list[Batch]:
        batch_size, seq_len = loader.stream.shape(step)
        source = prompt_source(loader.stream.corpus)
        scored = np.arange(seq_len)[None] >= seq_len - (source.length or seq_len)
        views = Views(np.zeros(seq_len, np.int64), scored, scored * 1.0)
        count = len(loader.world.local_indices(batch_size)) * self.passes(loader.stream.corpus)[0]
        size = micro_batch_size(seq_len, loader)
        return [make_batch([views], [(0, 0)] * min(count, size), loader)] * (1 + (count > size))

    def read_prompts(
        self,
        data: Any,
        tokenizer: Tokenizer | None,
        start: ModelConfig | None,
        download: bool,
        read: Callable,
    ) -> tuple[Corpus, list[Prompt], list[Prompt]]:
        if not isinstance(data, Files) or start is None:
            raise UserError(f"{type(self).__name__} needs a model in init_from, and records in data.path.")
        return open_prompts(data, tokenizer, download, functools.partial(read, text_is_chat=self.chat))

    def own_prompts(self, step: int) -> tuple[int, list[Prompt]]:
        """Return this rank's prompts of a step, after the number that the first one has in the whole run."""
        before, indices = self.run.loader.stream.indices(step)
        own = self.world.local_indices(len(indices))
        return before + own.start, [self.source.prompts[index] for index in indices[own]]

    def own_held_out(self) -> tuple[int, list[Prompt]]:
        """Do the same for validation, which takes prompts evenly spread, up to `trainer.eval_tokens`."""
        settings = self.run.settings
        source: Any = self.run.loader.stream.corpus.validation
        usable = source.usable(settings.seq_len)
        count = min(len(usable), max(1, settings.eval_tokens // settings.seq_len))
        own = self.world.local_indices(count)
        return own.start, [source.prompts[usable[number * len(usable) // count]] for number in own]

    def block_length(self, length: int) -> int:
        return self.run.loader.objective.factorization.block_length(length)

    @contextmanager
    def reference(self) -> Iterator[ParallelModel]:
        """Yield the model that the run started from, for forward passes without gradients."""
        with lora.disabled(self.base.model), lora.disabled(self.base.plain), self.base.inference():
            yield self.base

    def roll_out(
        self, model: ParallelModel, sampler: Sampler, prompts: list[Prompt], seed: int, first: int
    ) -> list[Rollout]:
        """Complete this rank's prompts, at its own pace. Every rank calls it inside `inference`."""
        loader = self.run.loader
        tokenizer = loader.stream.corpus.tokenizer
        factorization = loader.objective.factorization
        lm = LanguageModel(model.unsharded(), factorization, tokenizer, self.run.context, loader.plan.dtype)
        # Without gradients there is room for more than a micro-batch.
        lm.batch_size = max(
            1, max(loader.plan.micro_batch_tokens, TOKENS_A_PASS) // self.run.settings.seq_len
        )
        return roll_out(lm, sampler, prompts, self.source.length, seed, first)

    def gather(self, values: list[Any]) -> list[Any]:
        """Return the values of all ranks, in the order of their prompts."""
        return [value for of_rank in self.world.gather(values) for value in of_rank]

    def show(self, step: Step, rollouts: list[Rollout], **columns: Sequence[str | float]) -> None:
        """Log the first completions as a table."""
        rows = [
            {"prompt": str(rollout.prompt.given) or self._decoded(rollout.prompt), "completion": rollout.text}
            | {name: values[number] for name, values in columns.items()}
            for number, rollout in enumerate(rollouts[:_SHOWN])
        ]
        step.tables["completions"] = self.gather(rows)[:_SHOWN]

    def _decoded(self, prompt: Prompt) -> str:
        tokenizer = self.run.loader.stream.corpus.tokenizer
        return tokenizer.decode(prompt.ids) if tokenizer else ""


def prompt_source(corpus: Corpus) -> PromptSource:
    if not isinstance(source := corpus.sources.get(PROMPTS), PromptSource):
        raise UserError("This task trains on prompts. Name a file of them in data.path.")
    return source


class _Validate(Callback):
    def __init__(self, task: PostTraining) -> None:
        self.task = task

    def due(self, step: Step) -> bool:
        return step.validated

    def after(self, step: Step, trainer: "Trainer") -> None:
        self.task.validate(step, trainer)
