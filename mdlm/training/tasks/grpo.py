"""Reinforcement learning with group-relative advantages (GRPO, arXiv 2402.03300).

It maximises E[reward] - beta KL(policy ‖ reference). Each batch of completions is used for one update, so the policy
that drew them is the one that learns, and there is no ratio to clip.
"""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, Literal

import numpy as np
from pydantic import Field

from mdlm.batch import Batch
from mdlm.checkpoint.model import ModelConfig
from mdlm.core import rng
from mdlm.core.callback import Step
from mdlm.data import Corpus, Tokenizer
from mdlm.data.prompt_source import completion_length, with_prompts
from mdlm.data.prompts import read_prompt
from mdlm.diffusion.estimators import Estimator, Trajectory, Views
from mdlm.errors import Count, NonNegative, RewardFailed, UserError
from mdlm.evals.rollouts import Reward, Rollout
from mdlm.training.loader import BatchLoader
from mdlm.training.tasks.post_training import Chat, PostTraining, prompt_source
from mdlm.training.tasks.task import TaskContext
from mdlm.training.tasks.view_batches import ViewBatches

if TYPE_CHECKING:
    from mdlm.training.trainer import Trainer

log = logging.getLogger(__name__)


class GRPO(PostTraining):
    """conf/task/grpo.yaml explains the arguments."""

    generates = True

    def __init__(
        self,
        reward: str,
        estimator: Estimator,
        group_size: Annotated[int, Field(ge=2)],
        length: Count | Literal["auto"],
        beta: NonNegative,
        chat: Chat,
    ) -> None:
        self.reward = Reward(reward, "task.reward")
        self.estimator = estimator
        self.group_size = group_size
        self.length = length
        self.beta = beta
        self.chat = chat

    def open_data(
        self, data: Any, tokenizer: Tokenizer | None, start: ModelConfig | None, download: bool
    ) -> Corpus:
        corpus, training, validation = self.read_prompts(data, tokenizer, start, download, read_prompt)
        assert start
        length = self.length
        if length == "auto":
            length = start.completion_length or completion_length(
                [*training, *validation], start.context, "task.length"
            )
        return with_prompts(corpus, training, validation, length, self.group_size)

    def setup(self, run: TaskContext) -> None:
        if run.settings.batch_size % self.group_size:
            raise UserError(
                f"trainer.batch_size={run.settings.batch_size} counts completions, so it must be a multiple of "
                f"task.group_size={self.group_size}. Change one of them."
            )
        if run.sampler.temperature == 0:
            raise UserError("At sampler.temperature=0 a group's completions hardly differ. Set it near 1.")
        if isinstance(self.estimator, Trajectory) and not run.sampler.draws_exactly:
            log.warning(
                "This sampler does not draw from the model's own probabilities, so the gradient is approximate."
            )
        super().setup(run)

    def prepare(self, loader: BatchLoader, step: int) -> list[Batch]:
        first, prompts = self.own_prompts(step)
        with self.run.model.inference():
            rollouts = self.roll_out(self.run.model, self.run.sampler, prompts, loader.seed, first)
        rewards = self._rewards(rollouts)
        own = self.world.local_indices(len(rewards))
        self.sums = {
            "loss": -rewards[own].sum(),
            "count": len(rollouts),
            "reward": rewards[own].sum(),
            "length": sum(len(rollout.ids) for rollout in rollouts),
            "drawn": sum(rollout.drawn for rollout in rollouts),
            "informative": np.repeat(rewards.reshape(-1, self.group_size).std(axis=1) > 0, self.group_size)[
                own
            ].sum(),
            "log_prob": 0.0,
            "log_ratio": 0.0,
        }
        # A group shares its masks, so that their noise cancels along with the baseline.
        views = [
            self._views(rollout, number // self.group_size) for number, rollout in enumerate(rollouts, first)
        ]
        settings = self.run.settings
        is_logged = step == settings.steps or any(
            every and step % every == 0 for every in (settings.log_every, settings.eval_every)
        )
        advantages = leave_one_out(rewards, self.group_size)[own]
        return ViewBatches.of(self._weighted(views, advantages, is_logged), loader).batches

    def metrics(self, totals: Mapping[str, float]) -> dict[str, float]:
        count = max(totals["count"], 1)
        drawn = max(totals["drawn"], 1)
        return {
            "train/reward": totals["reward"] / count,
            "train/length": totals["length"] / count,
            "train/informative_groups": totals["informative"] / count,
            "train/kl": totals["log_ratio"] / drawn,
            "train/entropy": -totals["log_prob"] / drawn,
        }

    def validate(self, step: Step, trainer: "Trainer") -> None:
        first, prompts = self.own_held_out()
        with trainer.inference():
            rollouts = self.roll_out(self.run.model, self.run.sampler, prompts, seed=0, first=first)
        rewards = self._rewards(rollouts)
        step.metrics["val/reward"] = float(rewards.mean())
        if len(rewards) > 1:
            step.metrics["val/reward_stderr"] = float(rewards.std(ddof=1) / np.sqrt(len(rewards)))
        self.show(step, rollouts, reward=rewards[first:].tolist())

    def passes(self, corpus: Corpus) -> tuple[int, int]:
        length = prompt_source(corpus).length
        views = self.estimator.count(length)
        return views, length + (2 * views if self.beta else views * self.estimator.reads_log_probs)

    def _views(self, rollout: Rollout, group: int) -> Views:
        random = rng.generator(self.run.loader.seed, "views", group)
        completion = rollout.completion
        return self.estimator.views(completion, self.block_length(len(completion.tokens)), random)

    def _weighted(self, views: list[Views], advantages: np.ndarray, is_logged: bool) -> list[Views]:
        """Return the views with the weights of the cross-entropy. Forward passes that nothing needs are spared."""
        log_probs: Any = [None] * len(views)
        compares = self.beta or is_logged
        if compares or self.estimator.reads_log_probs:
            batches = ViewBatches.of(views, self.run.loader)
            with self.run.model.inference():
                log_probs = batches.log_probs(self.run.model)
        if compares:
            with self.reference() as reference:
                reference_log_probs = batches.log_probs(reference)
            estimates = np.array(list(map(Views.estimate, views, log_probs)))
            log_ratios = estimates - np.array(list(map(Views.estimate, views, reference_log_probs)))
            self.sums |= {"log_prob": estimates.sum(), "log_ratio": log_ratios.sum()}
        if self.beta:  # the KL's gradient is that of a reward of minus the log-ratio
            advantages = advantages - self.beta * log_ratios
            self.sums["loss"] += self.beta * log_ratios.sum()
        return [
            replace(each, weights=advantage * self.estimator.gradient_weights(each, values, advantage))
            for each, values, advantage in zip(views, log_probs, advantages, strict=True)
        ]

    def _rewards(self, rollouts: list[Rollout]) -> np.ndarray:
        """Return the rewards of all ranks' completions. A failure on one rank is raised on all."""
        try:
            results: list[Any] = self.reward(rollouts)
        except RewardFailed as failure:
            results = [failure]
        results = self.gather(results)
        for result in results:
            if isinstance(result, RewardFailed):
                raise result
        return np.array(results)


def leave_one_out(rewards: np.ndarray, group_size: int) -> np.ndarray:
    """Return each reward less the mean of the others in its group, which keeps the gradient unbiased."""
    groups = rewards.reshape(-1, group_size)
    groups = groups - groups[:, :1]  # so that equal rewards give exactly 0
    return ((groups - groups.mean(axis=1, keepdims=True)) * group_size / (group_size - 1)).ravel()
