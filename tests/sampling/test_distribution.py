"""Samplers against distributions that are known exactly."""

import functools
import itertools
import math
from collections import Counter

import numpy as np
import pytest
import torch

from mdlm.diffusion import Blocks, NextToken, WholeRow
from mdlm.rows import Rows
from mdlm.sampling import Ancestral, Canvas, Even, Remasking, Sampler
from mdlm.sampling.sampler import draw
from tests.sampling.toys import Table, filled, network_of, opinionated, tokens

SIZE, LENGTH, SAMPLES = 3, 3, 3000
MODEL = opinionated(SIZE, seed=3)
TEXTS = list(itertools.product(range(SIZE), repeat=LENGTH))


@functools.cache
@torch.no_grad()
def chances(factorization, text, masked):
    """p(each token of the text) with some masked, through the layout that training uses."""
    rows, masked = Rows(np.array([text]), np.ones((1, LENGTH), bool)), np.array([masked])
    batch = factorization.batch(rows, masked, np.ones(masked.shape), SIZE)
    hidden = MODEL(batch.tokens, batch.positions, batch.visibility and batch.visibility.dense())
    return MODEL.logits(hidden)[0].softmax(-1)[range(LENGTH), text].tolist()


def exact(factorization, timings):
    """The mean over `timings`, each of which gives the step at which every position is revealed."""

    def chance(text, steps):
        masks = [tuple(other >= step for other in steps) for step in steps]
        return math.prod(chances(factorization, text, masked)[i] for i, masked in enumerate(masks))

    return np.array([np.mean([chance(text, steps) for steps in timings]) for text in TEXTS])


def misfit(sampler, factorization, expected):
    """Pearson's statistic, in standard deviations above its mean."""
    assert expected.sum() == pytest.approx(1, abs=1e-5)
    seen = Counter(map(tuple, tokens(sampler, network_of(MODEL, factorization), [[None] * LENGTH] * SAMPLES)))
    observed, expected = np.array([seen[text] for text in TEXTS]), expected * SAMPLES
    rare = expected < 5
    if rare.any():
        observed, expected = (np.append(x[~rare], x[rare].sum()) for x in (observed, expected))
    freedom = len(expected) - 1
    return (((observed - expected) ** 2 / expected).sum() - freedom) / math.sqrt(2 * freedom)


ALL_ORDERS = list(itertools.permutations(range(LENGTH)))


@pytest.mark.parametrize("pace", [Even(), Ancestral(10_000)], ids=["first-hitting", "ancestral"])
@pytest.mark.parametrize(
    ("factorization", "orders"),
    [(WholeRow(), ALL_ORDERS), (Blocks(2), [(0, 1, 2), (1, 0, 2)]), (NextToken(), [(0, 1, 2)])],
)
@pytest.mark.slow
def test_samples_follow_the_models_exact_distribution(pace, factorization, orders):
    assert misfit(Sampler(pace), factorization, exact(factorization, orders)) < 3


@pytest.mark.slow
def test_a_single_step_fails_the_same_comparison():
    assert misfit(Sampler(Even(1)), WholeRow(), exact(WholeRow(), ALL_ORDERS)) > 10


@pytest.mark.parametrize("pace", [Ancestral(2), Remasking(2, cap=0, rescale=1)])
@pytest.mark.slow
def test_two_ancestral_steps_follow_the_two_step_chain(pace):
    timings = list(itertools.product(range(2), repeat=LENGTH))
    assert misfit(Sampler(pace), WholeRow(), exact(WholeRow(), timings)) < 3


@pytest.mark.parametrize(
    ("steps", "batch_size"), [(10, 1), (10_000, 5)]
)  # so that the logits fit a CPU's cache
@pytest.mark.slow
def test_a_long_tail_gets_its_share_from_a_bf16_model_at_any_step_count(steps, batch_size):
    probabilities = torch.tensor([[0.9] + [0.1 / 49_999] * 49_999])
    network = network_of(Table(probabilities).bfloat16(), dtype=torch.bfloat16)
    sampler, batch = Sampler(Ancestral(steps)), [[None] * 50] * batch_size
    drawn = np.array([tokens(sampler, network, batch, first_index=at) for at in range(0, 50, batch_size)])
    share = 1 - network.model.table.double().softmax(0)[0].item()
    assert (drawn > 0).mean() == pytest.approx(share, abs=3 * math.sqrt(0.09 / drawn.size))
    assert (drawn[drawn > 0] > 25_000).mean() == pytest.approx(0.5, abs=0.1)


def test_a_token_rarer_than_float32_can_resolve_has_exactly_its_share():
    logits = torch.tensor([[0.5, 1e-12, 0.5 - 1e-12]], dtype=torch.float64).log().expand(4, 3)
    uniform = 0.5 - torch.tensor([-1e-13, 1e-13, 9e-13, 11e-13], dtype=torch.float64)
    assert draw(logits, uniform, 1.0, None, 1.0).tolist() == [0, 1, 1, 2]


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "expected"),
    [
        (1, None, 1, [0, 0.1, 0.4, 0.2, 0.3, 0]),
        (0.5, None, 1, [0, 1 / 30, 16 / 30, 4 / 30, 9 / 30, 0]),
        (0, None, 1, [0, 0, 1, 0, 0, 0]),
        (1e-320, None, 1, [0, 0, 1, 0, 0, 0]),
        (1, 2, 1, [0, 0, 4 / 7, 0, 3 / 7, 0]),
        (1, 99, 1, [0, 0.1, 0.4, 0.2, 0.3, 0]),
        (1, None, 0.75, [0, 0, 4 / 9, 2 / 9, 3 / 9, 0]),
        (1, None, 0.01, [0, 0, 1, 0, 0, 0]),
        (1, 2, 0.5, [0, 0, 1, 0, 0, 0]),
    ],
)
def test_temperature_top_k_and_top_p_reshape_the_distribution(temperature, top_k, top_p, expected):
    grid = torch.cat([torch.arange(2000).double() / 2000, torch.tensor([1 - 2**-53], dtype=torch.float64)])
    logits = torch.tensor([0, 0.1, 0.4, 0.2, 0.3, 0]).double().log().expand(len(grid), -1)
    shares = draw(logits, grid, temperature, top_k, top_p).bincount(minlength=6) / len(grid)
    assert shares.tolist() == pytest.approx(expected, abs=2e-3)
    assert (shares == 0).tolist() == [share == 0 for share in expected]


@pytest.mark.parametrize(("cap", "rescale"), [(0.1, 1), (1, 0.5), (1, 1)])
def test_remasking_takes_tokens_back_and_keeps_the_masking_rate_on_schedule(cap, rescale):
    canvas, masks = Canvas([0] + [None] * 4000), []
    network = network_of(Table([[0.5, 0.5]]), context=4001)
    Sampler(Remasking(5, cap, rescale)).fill(
        network, [canvas], 0, [lambda: masks.append(canvas.masked.copy())]
    )
    assert [masked.mean() for masked in masks] == pytest.approx([0.8, 0.6, 0.4, 0.2, 0], abs=0.03)
    assert masks[2][~masks[1]].mean() == pytest.approx(min(cap, rescale), abs=0.04)
    assert not any(masked[0] for masked in masks)


@pytest.mark.parametrize("mask_id", [0, 4])
def test_a_mask_id_among_the_tokens_is_never_drawn(mask_id):
    sampler, network = Sampler(temperature=5, guidance=2), network_of(opinionated(5, mask_id))
    drawn = {token for canvas in filled(sampler, network, [[1] + [None] * 8] * 20) for token in canvas.tokens}
    assert drawn == set(range(5)) - {mask_id}
