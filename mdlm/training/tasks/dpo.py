"""Preference optimisation with ELBOs in place of log-probabilities (VRPO, arXiv 2505.19223).

The loss of a pair is -log sigmoid(beta × margin). The margin is how much more the chosen answer's ELBO has risen above
the reference's than the rejected one's. Both models and both answers see the same masks, so most noise cancels.
"""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from mdlm.batch import Batch
from mdlm.checkpoint.model import ModelConfig
from mdlm.core import rng
from mdlm.core.callback import Step
from mdlm.data import Corpus, Tokenizer
from mdlm.data.prompt_source import with_prompts
from mdlm.data.prompts import Prompt, read_pair
from mdlm.diffusion.estimators import Completion, Elbo, Estimator, Views
from mdlm.errors import Count, Positive
from mdlm.training.loader import BatchLoader
from mdlm.training.tasks.post_training import Chat, PostTraining
from mdlm.training.tasks.view_batches import ViewBatches

if TYPE_CHECKING:
    from mdlm.training.trainer import Trainer


class DPO(PostTraining):
    """conf/task/dpo.yaml explains the arguments."""

    def __init__(self, beta: Positive, draws: Count, chat: Chat) -> None:
        self.beta = beta
        self.estimator: Estimator = Elbo(draws)
        self.chat = chat

    def open_data(
        self, data: Any, tokenizer: Tokenizer | None, start: ModelConfig | None, download: bool
    ) -> Corpus:
        return with_prompts(*self.read_prompts(data, tokenizer, start, download, read_pair))

    def prepare(self, loader: BatchLoader, step: int) -> list[Batch]:
        first, pairs = self.own_prompts(step)
        views = self._views(self.estimator, pairs, loader.seed, first)
        margins = self._margins(self._gains(views, self.run.model.inference))
        self.sums = {
            "loss": _losses(margins).sum(),
            "count": len(pairs),
            "margin": margins.sum(),
            "preferred": _is_preferred(margins).sum(),
        }
        slopes = self.beta * np.exp(-_losses(-margins))  # beta × sigmoid(-margin)
        factors = np.outer(slopes, [1, -1]).ravel()
        weighted = [
            replace(each, weights=factor * each.weights) for each, factor in zip(views, factors, strict=True)
        ]
        return ViewBatches.of(weighted, loader).batches

    def metrics(self, totals: Mapping[str, float]) -> dict[str, float]:
        count = max(totals["count"], 1)
        return {
            "train/margin": totals["margin"] / count,
            "train/preference_accuracy": totals["preferred"] / count,
        }

    def validate(self, step: Step, trainer: "Trainer") -> None:
        first, pairs = self.own_held_out()
        views = self._views(Elbo(self.run.settings.eval_draws), pairs, seed=0, first=first)
        tokens = [int(each.weights.any(axis=0).sum()) for each in views]
        if len(gains := np.array(self.gather(self._gains(views, trainer.inference).tolist()))):
            margins = self._margins(gains)
            step.metrics["val/preference_accuracy"] = float(_is_preferred(margins).mean())
            step.metrics["val/preference_loss"] = float(_losses(margins).mean())
            step.metrics["val/chosen_gain"] = float(gains[0::2].sum() / sum(self.gather(tokens[0::2])))

    def passes(self, corpus: Corpus) -> tuple[int, int]:
        views = 2 * self.estimator.count(length=1)
        return views, 2 * views

    def _views(self, estimator: Estimator, pairs: list[Prompt], seed: int, first: int) -> list[Views]:
        """Return the views of each chosen and each rejected answer in turn.

        The shorter answer gets EOS padding, so both fill one canvas and neither's length is given away.
        """
        views = []
        for number, pair in enumerate(pairs, first):
            length = min(len(pair.ids) + max(map(len, pair.answers)), self.run.settings.seq_len)
            turns = (np.arange(length) >= len(pair.ids)).astype(np.int64)
            for answer in pair.answers:
                tokens = np.array([*pair.ids, *answer, *answer[-1:] * length][:length])
                random = rng.generator(seed, "views", number)
                views.append(estimator.views(Completion(tokens, turns), self.block_length(length), random))
        return views

    def _gains(self, views: list[Views], inference: Callable[[], AbstractContextManager[None]]) -> np.ndarray:
        """Return how far each answer's ELBO lies above the reference's."""
        batches = ViewBatches.of(views, self.run.loader)
        with inference():
            policy = np.array(list(map(Views.estimate, views, batches.log_probs(self.run.model))))
        with self.reference() as reference:
            return policy - np.array(list(map(Views.estimate, views, batches.log_probs(reference))))

    def _margins(self, gains: np.ndarray) -> np.ndarray:
        return self.beta * (gains[0::2] - gains[1::2])


def _losses(margins: np.ndarray) -> np.ndarray:
    return np.logaddexp(0, -margins)


def _is_preferred(margins: np.ndarray) -> np.ndarray:
    """Return 1 where the chosen answer has gained more, and a half for a tie."""
    return (1 + np.sign(margins)) / 2
