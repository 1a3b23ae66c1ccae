"""A policy that is small enough to list every way in which the sampler can fill its canvas."""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path

import tokenizers
import torch
from torch import Tensor

from mdlm.checkpoint import state
from mdlm.checkpoint.model import TRANSFORMER, ModelConfig, recipe_of, write_weights
from mdlm.config.command import compose
from mdlm.data import Tokenizer
from mdlm.diffusion import Factorization
from mdlm.models import Transformer
from mdlm.parallel.world import DistContext
from mdlm.training.build import build_trainer, choose_plan
from mdlm.training.resolve import resolve
from mdlm.training.spec import make_spec
from mdlm.training.trainer import Trainer
from mdlm.vocabulary import Vocabulary

WORDS = ["a", "b", "c", "<eos>"]
END = 3
MASK = 4
PROMPT = [0]
SHAPE = {"dim": 16, "layers": 1, "heads": 2, "ff_dim": 16, "embedding_std": 0.15}


def reward_of(ids: list[int]) -> float:
    """Like a puzzle's, it depends on how tokens go together: 1 for each two neighbours that differ."""
    return float(sum(first != second for first, second in itertools.pairwise(ids)))


def reward(completion_ids: list[list[int]]) -> list[float]:
    return list(map(reward_of, completion_ids))


def save_policy(folder: Path, factorization: Factorization, seed: int = 0) -> Transformer:
    """Write a random model, and prompts.jsonl beside it."""
    model = Transformer(Vocabulary(len(WORDS), MASK), **SHAPE)
    model.initialise(seed)
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: id for id, word in enumerate(WORDS)}))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    folder.mkdir()
    config = ModelConfig(
        {"_target_": TRANSFORMER, **SHAPE}, recipe_of(factorization), len(WORDS), MASK, 16, True, 1
    )
    config.write(folder, Tokenizer("words", backend, {"eos_token": WORDS[END]}))
    write_weights(folder, model.named_parameters())
    (folder.parent / "prompts.jsonl").write_text(json.dumps({"prompt": "a"}))
    return model


def trainer_for(folder: Path, keys: str, weights: Path | None = None) -> Trainer:
    """Return a trainer that starts from `folder`, and whose trained model holds `weights`."""
    overrides = (
        f"init_from={folder} hardware=cpu hardware.precision=fp32 trainer.grad_clip=null {keys}".split()
    )
    resolved = resolve(compose("train", overrides), overrides)
    spec = make_spec(resolved.config, resolved.corpus)
    world = DistContext(torch.device("cpu"))
    trainer = build_trainer(spec, world, choose_plan(spec, world))
    state.load_weights(trainer.state, [weights or folder])
    return trainer


def grpo_keys(folder: Path, length: int) -> str:
    return f"recipe=grpo data.path={folder.parent}/prompts.jsonl task.reward={__name__}.reward task.length={length}"


def gradient_of_step(trainer: Trainer, step: int) -> Tensor:
    """Return the task's own gradient of the objective, which is minus that of the loss."""
    trainer.state.optimizer.zero_grad()
    trainer.compute_gradients(trainer.task.prepare(trainer.loader, step))
    return -torch.cat([weight.grad.flatten() for weight in trainer.state.weights.values()])


def trajectories(
    model: Transformer, length: int, block: int
) -> Iterator[tuple[list[int], list[int], Tensor]]:
    """Yield the tokens, the turn of each, and the probability, of every way to draw a token a step."""

    def continued(tokens: list[int], turns: list[int], probability: Tensor) -> Iterator:
        masked = [place for place, token in enumerate(tokens) if token == MASK]
        start = masked[0] // block * block if masked else len(tokens)
        if not masked or END in tokens[:start]:  # the sampler stops after the block that holds an end token
            yield tokens, turns, probability
            return
        seen = torch.tensor([tokens[: start + block]])
        blocks = torch.arange(seen.shape[1]) // block
        probabilities = model.logits(model(seen, mask=(blocks <= blocks[:, None])[None, None]))[0].softmax(-1)
        choices = [place for place in masked if place < start + block]
        for place in choices:
            for token in range(len(WORDS)):
                yield from continued(
                    [*tokens[:place], token, *tokens[place + 1 :]],
                    [*turns[:place], max(turns) + 1, *turns[place + 1 :]],
                    probability * probabilities[place, token] / len(choices),
                )

    return continued([*PROMPT, *[MASK] * length], [*[0] * len(PROMPT), *[-1] * length], torch.ones(()))


def completion_of(tokens: list[int]) -> list[int]:
    return tokens[len(PROMPT) : [*tokens, END].index(END)]


def true_gradient(model: Transformer, length: int, block: int) -> Tensor:
    """Differentiate the expected reward itself."""
    listed = trajectories(model, length, block)
    expected = sum(probability * reward_of(completion_of(tokens)) for tokens, _, probability in listed)
    return torch.cat([each.flatten() for each in torch.autograd.grad(expected, list(model.parameters()))])
