"""Completions of prompts, and their rewards under a user's function."""

import copy
import inspect
import math
import pkgutil
import traceback
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from mdlm.data.prompts import Prompt
from mdlm.diffusion.estimators import NEVER_DRAWN, Completion
from mdlm.errors import RewardFailed, UserError
from mdlm.sampling import Confidence, Sampler

if TYPE_CHECKING:
    from mdlm.lm import LanguageModel


@dataclass(frozen=True)
class Rollout:
    prompt: Prompt
    completion: Completion
    ids: list[int]  # the completion, up to its end token
    text: str
    passes: int

    @property
    def drawn(self) -> int:
        return int(self.completion.drawn.sum())


class _RandomWithConfidence(Confidence):
    """The random order, which also notes each token's probability."""

    blind = True


def roll_out(
    lm: "LanguageModel", sampler: Sampler, prompts: Sequence[Prompt], length: int, seed: int, first: int
) -> list[Rollout]:
    """Complete each prompt. Its draws depend on the seed and on its number, which counts from `first`."""
    canvases = [lm.canvas(prompt.ids, length, number) for number, prompt in enumerate(prompts, first)]
    # The sampler fills these in place, and they stay whole when it cuts a canvas at its end token.
    uncut = [(canvas.tokens, canvas.masked, canvas.revealed_at, canvas.scores) for canvas in canvases]
    if sampler.draws_exactly:
        sampler = replace(sampler, order=_RandomWithConfidence())
    sampler.fill(lm.network, canvases, seed, batch_size=lm.batch_size)
    rollouts = []
    for prompt, canvas, (tokens, masked, turns, scores) in zip(prompts, canvases, uncut, strict=True):
        canvas.cut_at(lm.network.stop_ids)
        text = lm.reply(canvas) if prompt.is_chat else lm.continuation(prompt.given, canvas)
        ids = canvas.tokens[len(prompt.ids) :].tolist()
        completion = Completion(tokens, np.where(masked, NEVER_DRAWN, turns), scores)
        rollouts.append(Rollout(prompt, completion, ids, text, canvas.passes))
    return rollouts


class Reward:
    """Calls a function as TRL does: `score(prompts, completions, **columns)` returns a number for each."""

    def __init__(self, name: str, key: str) -> None:
        self.label = f"{key}={name}"
        try:
            self.function = pkgutil.resolve_name(name)
            parameters = inspect.signature(self.function).parameters
        except Exception as error:  # importing runs the user's module
            raise UserError(
                f"{self.label} cannot be imported as a function: {type(error).__name__}: {error}. Name it as "
                "MODULE.FUNCTION, such as mdlm.rewards.gsm8k, and run from the folder that holds your module."
            ) from None
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        self.accepted = None if takes_any else set(parameters)

    def __call__(self, rollouts: Sequence[Rollout]) -> list[float]:
        if not rollouts:
            return []
        try:
            rewards = self._call(rollouts)
        except Exception as error:
            raise self._failure(*self._culprit(rollouts, error)) from None
        for rollout, reward in zip(rollouts, rewards, strict=True):
            if not math.isfinite(reward):
                raise self._failure(rollout, f"returned {reward}, which is not a finite number,")
        return rewards

    def _call(self, rollouts: Sequence[Rollout]) -> list[float]:
        names = dict.fromkeys(name for rollout in rollouts for name in rollout.prompt.columns)
        arguments = {name: [rollout.prompt.columns.get(name) for rollout in rollouts] for name in names}
        arguments["prompts"] = [rollout.prompt.given for rollout in rollouts]
        arguments["completions"] = list(map(_as_given, rollouts))
        arguments["completion_ids"] = [rollout.ids for rollout in rollouts]
        if self.accepted is not None:
            arguments = {name: values for name, values in arguments.items() if name in self.accepted}
        rewards = [
            math.nan if each is None else float(each) for each in self.function(**copy.deepcopy(arguments))
        ]
        if len(rewards) != len(rollouts):
            raise ValueError(f"it returned {len(rewards)} rewards for {len(rollouts)} completions")
        return rewards

    def _culprit(self, rollouts: Sequence[Rollout], error: Exception) -> tuple[Rollout, str]:
        """Return the first sample on which the function also fails alone, with the cause."""
        culprit = rollouts[0]
        for rollout in rollouts:
            try:
                self._call([rollout])
            except Exception as alone:
                culprit = rollout
                error = alone
                break
        frame = traceback.extract_tb(error.__traceback__)[-1]
        place = "" if frame.filename == __file__ else f" at {frame.filename}, line {frame.lineno},"
        return culprit, f"failed with {type(error).__name__}: {error}{place}"

    def _failure(self, rollout: Rollout, cause: str) -> RewardFailed:
        return RewardFailed(
            f"{self.label} {cause} on the sample of {rollout.prompt.place}:\n"
            f"  prompt: {rollout.prompt.given!r:.1000}\n  completion: {rollout.text!r:.2000}\n"
            "Make it return a finite number for every completion."
        )


def _as_given(rollout: Rollout) -> Any:
    """Return text for a prompt of text, and a list of one message for a prompt of messages."""
    is_text = isinstance(rollout.prompt.given, str)
    return rollout.text if is_text else [{"role": "assistant", "content": rollout.text}]
