"""The tasks' losses and gradients, on a vocabulary that is small enough to enumerate."""

import itertools
import json
import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from experiments.post_training import enumeration
from experiments.post_training.enumeration import END, completion_of, reward_of, trajectories
from mdlm.diffusion import Blocks, WholeRow
from mdlm.diffusion.estimators import Completion, Elbo, Estimator, Sandwich, Trajectory, Views
from mdlm.training.tasks.distill import CertaintyForcing
from mdlm.training.tasks.view_batches import ViewBatches
from tests.toys import assert_close, differentiable_nelbo, enumerated_nelbo

pytestmark = pytest.mark.slow

LENGTH = 3
POLICIES = {"whole": (WholeRow(), 4), "blocks": (Blocks(2), 2)}


def gradient(model):
    return torch.cat([weight.grad.flatten() for weight in model.parameters()])


@pytest.mark.parametrize("policy", POLICIES)
def test_the_trajectory_estimator_gives_the_true_policy_gradient(tmp_path, policy):
    factorization, block = POLICIES[policy]
    model = enumeration.save_policy(tmp_path / "policy", factorization)
    true = enumeration.true_gradient(model, LENGTH, block)
    keys = enumeration.grpo_keys(tmp_path / "policy", LENGTH)
    trainer = enumeration.trainer_for(
        tmp_path / "policy", f"{keys} trainer.batch_size=4096 task/estimator=trajectory"
    )

    # Its exact expectation, over every trajectory
    weighted = []
    with torch.no_grad():
        for tokens, turns, probability in trajectories(model, LENGTH, block):
            completion = Completion(np.array(tokens), np.array(turns))
            views = trainer.task.estimator.views(completion, block, np.random.default_rng(0))
            weighted.append(
                replace(views, weights=views.weights * float(probability) * reward_of(completion_of(tokens)))
            )
    trainer.state.model.backward(ViewBatches.of(weighted, trainer.loader).batches)
    assert_close(-gradient(trainer.state.model.model), true, 1e-4, "the expectation")

    # The whole step, with the real sampler and the baseline. Without the baseline's factor it would be 12% short.
    sampled = enumeration.gradient_of_step(trainer, 1)
    assert_close(sampled, true, 0.2, "a sample")
    assert float(sampled @ true / (true @ true)) == pytest.approx(1, abs=0.08)


def test_the_kl_term_has_the_gradient_of_the_kl_between_trajectories(tmp_path):
    reference = enumeration.save_policy(tmp_path / "reference", WholeRow())
    policy = enumeration.save_policy(tmp_path / "policy", WholeRow(), seed=1)
    pairs = zip(trajectories(policy, 2, 3), trajectories(reference, 2, 3), strict=True)
    kl = sum(p * (p / q.detach()).log() for (*_, p), (*_, q) in pairs)
    (-2 * kl).backward()
    expected = gradient(policy) + enumeration.true_gradient(policy, 2, 3)
    keys = f"{enumeration.grpo_keys(tmp_path / 'reference', 2)} trainer.batch_size=4096 task.beta=2"
    trainer = enumeration.trainer_for(
        tmp_path / "reference", f"{keys} task/estimator=trajectory", tmp_path / "policy"
    )
    assert_close(enumeration.gradient_of_step(trainer, 1), expected, 0.15, "the gradient")
    assert trainer.metrics()["train/kl"] == pytest.approx(kl.item() / 2, rel=0.1)


def test_sampled_views_have_the_weights_of_all_views_on_average():
    turns = np.array([0, 3, 1, 5, 2, 4, 6])
    completion = Completion(np.zeros(7), turns, np.array([0, 0.1, 0.99, 1, 0.5, 0.9, 0.7]))
    random = np.random.default_rng(0)
    draws = [Trajectory(2).views(completion, 7, random) for _ in range(4000)]
    assert max(len(views.weights) for views in draws) == 2
    assert np.mean([views.weights.sum(axis=0) for views in draws], axis=0) == pytest.approx(
        [0, *[1] * 6], abs=0.25
    )
    for views in draws[:20]:
        for masked, weights in zip(views.masked, views.weights, strict=True):
            assert masked.tolist() == (turns >= turns[weights > 0]).tolist()


@pytest.mark.parametrize("policy", POLICIES)
def test_the_elbo_estimator_is_unbiased(tmp_path, policy):
    factorization, block = POLICIES[policy]
    model = enumeration.save_policy(tmp_path / "policy", factorization)
    trainer = enumeration.trainer_for(tmp_path / "policy", enumeration.grpo_keys(tmp_path / "policy", LENGTH))
    tokens, turns = np.array([0, 2, 1, END]), np.array([0, 1, 1, 1])
    views = Elbo(500).views(Completion(tokens, turns), block, np.random.default_rng(0))
    with trainer.inference():
        (log_probs,) = ViewBatches.of([views], trainer.loader).log_probs(trainer.state.model)
    assert -views.estimate(log_probs) == pytest.approx(
        enumerated_nelbo(model, tokens, block, turns > 0), rel=0.01
    )


def test_the_sandwich_differentiates_its_upper_bound_for_a_negative_advantage():
    estimator = Sandwich(draws=3, exponent=1.5)
    views = estimator.views(Completion(np.zeros(5), np.array([0, 1, 2, 3, 4])), 5, np.random.default_rng(0))
    log_probs = -torch.rand(views.weights.shape, generator=torch.Generator().manual_seed(0)).requires_grad_()
    weights = torch.tensor(views.weights)
    upper = (weights * (1.5 * log_probs).exp()).sum(0)[1:].log().sum() / 1.5
    (expected,) = torch.autograd.grad(((weights * log_probs).sum() + upper) / 2, log_probs)
    assert estimator.gradient_weights(views, log_probs.detach().numpy(), -1) == pytest.approx(
        expected.numpy(), abs=1e-6
    )
    assert estimator.gradient_weights(views, log_probs.detach().numpy(), 1) is views.weights


class EveryMask(Estimator):
    def views(self, completion, block, random):
        free = np.flatnonzero(completion.drawn)
        subsets = [each for k in range(1, len(free) + 1) for each in itertools.combinations(free, k)]
        weights = np.zeros((len(subsets), len(completion.tokens)))
        for row, subset in zip(weights, subsets, strict=True):
            row[list(subset)] = 1 / (len(subset) * math.comb(len(free), len(subset)))
        return Views(completion.tokens, weights > 0, weights)

    def count(self, length):
        return 2**length


def test_dpos_loss_and_gradient_equal_their_closed_form(tmp_path):
    reference = enumeration.save_policy(tmp_path / "reference", WholeRow())
    policy = enumeration.save_policy(tmp_path / "policy", WholeRow(), seed=1)
    (tmp_path / "pairs.jsonl").write_text(json.dumps({"prompt": "a", "chosen": " b c", "rejected": " c"}))
    chosen, rejected = [0, 1, 2, END], [0, 2, END, END]

    def elbo(model, row):
        return -differentiable_nelbo(model, row, loss_mask=[0, 1, 1, 1])

    gains = [elbo(policy, row) - elbo(reference, row).detach() for row in (chosen, rejected)]
    loss = -torch.nn.functional.logsigmoid(0.7 * (gains[0] - gains[1]))
    loss.backward()

    keys = f"recipe=dpo data.path={tmp_path}/pairs.jsonl task.beta=0.7 task.draws=1000 trainer.batch_size=1"
    trainer = enumeration.trainer_for(tmp_path / "reference", keys, tmp_path / "policy")
    assert_close(-enumeration.gradient_of_step(trainer, 1), gradient(policy), 0.05, "with sampled masks")
    assert trainer.metrics()["train/loss"] == pytest.approx(loss.item(), rel=0.03)
    trainer.task.estimator = EveryMask()
    assert_close(-enumeration.gradient_of_step(trainer, 1), gradient(policy), 1e-4, "with every mask")
    assert trainer.metrics()["train/loss"] == pytest.approx(loss.item(), rel=1e-5)


def test_certainty_forcing_adds_the_entropy_of_right_predictions_alone():
    logits = torch.tensor([[0.75, 0.25], [0.75, 0.25]]).log()
    entropy = -(0.9 * math.log(0.9) + 0.1 * math.log(0.1))  # at temperature 0.5
    expected = [-math.log(0.75) + 2 * entropy, -math.log(0.25)]
    assert CertaintyForcing(2)(logits, torch.tensor([0, 1])).tolist() == pytest.approx(expected)
