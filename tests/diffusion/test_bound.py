"""Every estimator against exact enumeration of all masks."""

import itertools
import math

import numpy as np
import pytest
import torch

from mdlm import diffusion as d
from mdlm.evals.bound import Bound, BoundEstimator
from tests.toys import enumerated_nelbo, rows_of, scorer_of, toy_model

ROW = [3, 0, 4, 1, 1, 2]
FULL_RANGE = [d.Linear(), d.Cosine(), d.Polynomial(2.0), d.Polynomial(0.5), d.Geometric(1e-4, 20.0)]


@pytest.fixture(scope="module")
def model():
    return toy_model()


@torch.no_grad()
def estimate(model, objective, rows=12_000, loss_mask=None):
    """The training loss on many copies of ROW, and its standard error."""
    clean = rows_of(np.tile(ROW, (rows, 1)), loss_mask=np.tile(loss_mask or [True] * 6, (rows, 1)))
    batch = objective.noise(clean, d.Draw(0, 1, range(rows), rows), mask_id=5)
    total, losses = scorer_of(model)(batch)
    by_row = (
        np.bincount(batch.scored // batch.tokens.shape[1] % rows, losses, rows)
        * rows
        / batch.counts[0].item()
    )
    return (total / batch.counts[0]).item(), by_row.std() / math.sqrt(rows)


def masked_diffusion(schedule=None, times=None, weighting=None, **options):
    return d.MaskedDiffusion(
        schedule or d.Linear(), times or d.Stratified(), weighting or d.Elbo(), **options
    )


def assert_agrees(estimated, exact):
    mean, stderr = estimated
    assert stderr < 0.025 * exact, "too noisy to show anything"
    assert mean == pytest.approx(exact, abs=4 * stderr)


@pytest.mark.slow
@pytest.mark.parametrize("schedule", FULL_RANGE, ids=repr)
def test_every_full_range_schedule_estimates_the_bound(model, schedule):
    assert_agrees(estimate(model, masked_diffusion(schedule)), enumerated_nelbo(model, ROW) / 6)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"times": d.Independent()},
        {"complementary": True},
        {"block_size": 2},
        {"block_size": 4, "complementary": True},
    ],
    ids=", ".join,
)
def test_variants_estimate_their_bound(model, options):
    exact = enumerated_nelbo(model, ROW, options.get("block_size")) / 6
    assert_agrees(estimate(model, masked_diffusion(**options)), exact)


def test_a_prompt_is_neither_scored_nor_counted(model):
    loss_mask = [False, False, True, True, True, True]
    exact = enumerated_nelbo(model, ROW, loss_mask=loss_mask) / 4
    assert_agrees(estimate(model, masked_diffusion(), loss_mask=loss_mask), exact)


@pytest.mark.slow
@torch.no_grad()
def test_the_t_step_bound_equals_its_sum_over_steps(model):
    schedule, steps, exact = d.Cosine(), 3, 0.0
    rates = schedule.rate(np.linspace(0, 1, steps + 1))
    for masked in map(torch.tensor, itertools.product([False, True], repeat=6)):
        logits = model.logits(model(torch.where(masked, 5, torch.tensor(ROW))[None]))[0]
        cost = -logits.log_softmax(-1)[range(6), ROW][masked].sum().item()
        for before, rate in itertools.pairwise(rates):
            k = int(masked.sum())
            exact += rate**k * (1 - rate) ** (6 - k) * (rate - before) / rate * cost / 6
    assert_agrees(estimate(model, masked_diffusion(schedule, weighting=d.StepElbo(steps))), exact)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("objective", "share"),
    [
        *((masked_diffusion(schedule), 1) for schedule in [*FULL_RANGE, d.Clipped(0.3, 0.8)]),
        (masked_diffusion(weighting=d.Unweighted()), 0.5),
    ],
)
def test_what_a_uniform_model_scores_in_training(objective, share):
    # Its loss is ln V at every position, so the weights alone decide, and long rows make the mean sharp.
    batch = objective.noise(rows_of(np.zeros((2000, 512), int)), d.Draw(0, 1, range(2000), 2000), mask_id=5)
    assert (batch.weights.sum() / batch.counts[0]).item() == pytest.approx(share, rel=4e-3)


def validated(model, factorization, rows, draws):
    estimator = BoundEstimator(scorer_of(model), factorization, draws)
    return Bound.of(estimator.tally(rows, np.arange(len(rows)), batch_size=4096), estimator.draws)


@pytest.mark.parametrize("block_size", [None, 2, 4])
def test_validation_estimates_the_bound(model, block_size):
    factorization = d.Blocks(block_size) if block_size else d.WholeRow()
    bound = validated(model, factorization, rows_of(np.tile(ROW, (1500, 1))), draws=4)
    assert_agrees((bound.nelbo, bound.stderr), enumerated_nelbo(model, ROW, block_size) / 6)


@pytest.mark.parametrize("factorization", [d.WholeRow(), d.Blocks(4), d.NextToken()], ids=repr)
def test_a_uniform_model_scores_ln_v_on_every_validation_draw(factorization):
    tokens = np.random.default_rng(0).integers(5, size=(3, 10))
    bound = validated(toy_model(sharpness=0), factorization, rows_of(tokens, loss_mask=tokens > 0), draws=1)
    assert bound.nelbo == pytest.approx(math.log(5), rel=1e-6)
    assert bound.stderr == pytest.approx(0, abs=1e-6)


@pytest.mark.slow
def test_the_standard_error_is_the_spread_over_seeds(model):
    rows = rows_of(np.tile(ROW, (24, 1)))
    bounds = [
        Bound.of(BoundEstimator(scorer_of(model), d.WholeRow(), 2, seed).tally(rows, np.arange(24), 48), 2)
        for seed in range(150)
    ]
    spread = np.std([bound.nelbo for bound in bounds])
    assert np.mean([bound.stderr for bound in bounds]) == pytest.approx(spread, rel=0.2)


def test_bits_per_byte_counts_each_tokens_bytes():
    estimator = BoundEstimator(scorer_of(toy_model(sharpness=0)), d.WholeRow(), 2, byte_lengths=np.arange(5))
    bound = Bound.of(estimator.tally(rows_of(ROW), np.arange(1), 1), 2)
    assert bound.bits_per_byte == pytest.approx(6 * math.log2(5) / sum(ROW))


def test_one_block_is_mdlm(model):
    assert estimate(model, masked_diffusion(block_size=6), 50)[0] == pytest.approx(
        estimate(model, masked_diffusion(), 50)[0], rel=1e-5
    )


def test_blocks_of_one_token_give_the_chain_rule_exactly(model):
    exact = enumerated_nelbo(model, ROW, block_size=1) / 6
    assert estimate(model, masked_diffusion(block_size=1), 1)[0] == pytest.approx(exact, rel=1e-5)


@pytest.mark.parametrize("objective", [d.Autoregressive(), masked_diffusion(block_size=1)])
@torch.no_grad()
def test_a_left_to_right_likelihood_sums_to_one(model, objective):
    every_row = np.array(list(itertools.product(range(5), repeat=3)))
    batch = objective.noise(rows_of(every_row), d.Draw(0, 1, range(125), 125), mask_id=5)
    nats = np.bincount(batch.scored // batch.tokens.shape[1], scorer_of(model)(batch)[1])
    assert np.exp(-nats).sum() == pytest.approx(1, rel=1e-5)
