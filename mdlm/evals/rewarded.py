"""The mean reward of a trained model's completions, for `mdlm evaluate reward=`."""

import functools
import math
from typing import TYPE_CHECKING, Any

import numpy as np

from mdlm.data import Files
from mdlm.data.prompt_source import completion_length
from mdlm.data.prompts import read_prompt
from mdlm.errors import UserError
from mdlm.evals.held_out import progress
from mdlm.evals.rollouts import Reward, roll_out
from mdlm.sampling import Sampler

if TYPE_CHECKING:
    from mdlm.lm import LanguageModel


def measure_reward(
    lm: "LanguageModel",
    sampler: Sampler,
    reward: Reward,
    data: Any,
    length: int | None,
    chat: bool,
    seed: int,
) -> dict[str, Any]:
    """Complete every prompt of `data` once."""
    if not isinstance(data, Files) or lm.model.vocabulary.image:
        raise UserError("reward= is for a model of text, and for records with prompts in data.path.")
    read = functools.partial(read_prompt, text_is_chat=chat)
    _, prompts, _ = data.open_records(lm.tokenizer, True, read, whole=True)
    length = length or lm.completion_length or completion_length(prompts, lm.context, "length")
    for prompt in prompts:
        lm.canvas(prompt.ids, length)  # refuses one that is too long, before any work
    rollouts = []
    rewards = []
    for start in progress(range(0, len(prompts), lm.batch_size), "Generating"):
        batch = roll_out(lm, sampler, prompts[start : start + lm.batch_size], length, seed, start)
        rewards += reward(batch)
        rollouts += batch
    passes = sum(rollout.passes for rollout in rollouts)
    return {
        "reward": float(np.mean(rewards)),
        "reward_stderr": float(np.std(rewards, ddof=1)) / math.sqrt(len(rewards))
        if len(rewards) > 1
        else None,
        "tokens_per_pass": sum(rollout.drawn for rollout in rollouts) / passes,
        "passes": passes / len(rollouts),
        "prompts": len(rollouts),
        "length": length,
        "completions": [
            {"prompt": rollout.prompt.given, "completion": rollout.text, "reward": each}
            for rollout, each in zip(rollouts, rewards, strict=True)
        ],
    }
