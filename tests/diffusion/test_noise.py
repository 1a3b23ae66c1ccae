import statistics

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mdlm import diffusion as d
from mdlm.diffusion.weightings import Masking
from mdlm.errors import UserError
from tests.toys import rows_of, toy_model

SCHEDULES = [d.Linear(), d.Cosine(), d.Polynomial(0.5), d.Geometric(1e-4, 20.0), d.Clipped(0.3, 0.8)]


@pytest.mark.parametrize("schedule", SCHEDULES, ids=repr)
def test_slope_is_the_derivative_of_rate(schedule):
    t, h = np.linspace(0.05, 0.95, 19), 1e-6
    numeric = (schedule.rate(t + h) - schedule.rate(t - h)) / (2 * h)
    np.testing.assert_allclose(schedule.slope(t), numeric, rtol=1e-4, atol=1e-9)


@given(st.integers(1, 40), st.integers(1, 3), st.integers(1, 1000))
def test_each_block_has_its_own_stratum(batch_size, blocks, step):
    times = d.Stratified().times(d.Draw(0, step, range(batch_size), batch_size), blocks)
    assert sorted(np.ceil(times.ravel() * times.size)) == list(range(1, times.size + 1))


def test_bell_times_have_normal_log_odds():
    times = d.Bell(0.7).times(d.Draw(0, 1, range(1000), 1000), 1).ravel()
    normal = statistics.NormalDist(0, 0.7)
    quantiles = sorted(normal.cdf(log_odds) for log_odds in np.log(times / (1 - times)))
    np.testing.assert_allclose(quantiles, (np.arange(1000) + 0.5) / 1000, atol=0.501e-3)


def test_every_ranks_share_is_masked_about_equally():
    for step in range(20):
        times = d.Stratified().times(d.Draw(0, step, range(128), 128), 1)
        np.testing.assert_allclose(times.reshape(4, -1).mean(axis=1), 0.5, atol=0.05)


@given(st.integers(1, 8), st.sampled_from([None, 3]), st.integers(0, 2**40))
def test_a_rows_noise_does_not_depend_on_the_split(cut, block_size, seed):
    rows = rows_of(np.arange(90).reshape(9, 10))
    objective = d.MaskedDiffusion(d.Cosine(), d.Stratified(), d.Elbo(), block_size)
    whole, first, second = (
        objective.noise(rows[picks.start : picks.stop], d.Draw(seed, 7, picks, 9), 99)
        for picks in (range(9), range(cut), range(cut, 9))
    )
    assert torch.equal(whole.tokens, torch.cat([first.tokens, second.tokens]))
    weights = torch.cat([first.weights, second.weights])
    assert torch.equal(whole.weights[whole.weights > 0], weights[weights > 0])


def test_a_run_has_few_shapes():
    objective, rows = (
        d.MaskedDiffusion(d.Linear(), d.Independent(), d.Elbo()),
        rows_of(np.zeros((4, 100), int)),
    )
    sizes = {len(objective.noise(rows, d.Draw(0, step, range(4), 4), 9).scored) for step in range(300)}
    assert 1 < len(sizes) <= 32


def test_complementary_copies_score_each_token_once():
    objective = d.MaskedDiffusion(d.Linear(), d.Stratified(), d.Elbo(), complementary=True)
    batch = objective.noise(rows_of(np.arange(40).reshape(4, 10)), d.Draw(0, 1, range(4), 4), 99)
    assert sorted(batch.targets[batch.weights > 0].tolist()) == list(range(40))
    with pytest.raises(UserError, match="t_step"):
        d.MaskedDiffusion(d.Linear(), d.Stratified(), d.StepElbo(8), complementary=True)


def test_cart_matches_its_formula_and_stops_at_a_segment():
    masked, segments = np.random.default_rng(0).random((1, 30)) < 0.6, np.arange(30)[None] // 20
    ones = np.ones((1, 30))
    weights = d.Cart(0.3).weights(Masking(d.Linear(), ones, ones, masked, segments))
    for i in np.flatnonzero(masked):
        near = [j for j in np.flatnonzero(~masked) if j // 20 == i // 20]
        assert weights[0, i] == pytest.approx(sum(0.15 * 0.7 ** (abs(i - j) - 1) for j in near))


@pytest.mark.parametrize("segments", [None, [0, 0, 0, 0, 1, 1, 1, 2]])
@pytest.mark.parametrize(
    ("factorization", "may_see"),
    [
        (d.WholeRow(), lambda query, key, masked: not masked),
        (
            d.Blocks(3),
            lambda query, key, masked: key // 3 < query // 3 or (key // 3 == query // 3 and not masked),
        ),
        (d.NextToken(), lambda query, key, masked: key < query),
    ],
)
@torch.no_grad()
def test_a_token_changes_exactly_the_logits_that_may_see_it(factorization, may_see, segments):
    model, tokens = toy_model(), np.array([3, 0, 4, 1, 1, 2, 0, 3])
    masked = np.array([[1, 0, 1, 1, 0, 1, 0, 1]], bool)

    def logits(tokens):
        batch = factorization.batch(
            rows_of(tokens, segments=segments and np.array([segments])), masked, masked, 5
        )
        mask = batch.visibility and batch.visibility.dense()
        assert batch.attended == (8 if mask is None else mask.sum() / batch.tokens.numel())
        return model.logits(model(batch.tokens, batch.positions, mask))[0, :8]

    for key in range(8):
        changed = tokens.copy()
        changed[key] = (changed[key] + 1) % 5
        moved = (logits(changed) != logits(tokens)).any(dim=-1).tolist()
        together = [segments is None or segments[query] == segments[key] for query in range(8)]
        assert moved == [together[query] and may_see(query, key, masked[0, key]) for query in range(8)]


def test_annealing_goes_from_causal_to_open_and_changes_nothing_else():
    parts = (d.Linear(), d.Stratified(), d.Elbo())
    segments = np.array([[0] * 5 + [1] * 7, [0] * 8 + [1] * 3 + [2]])
    rows = rows_of(np.arange(24).reshape(2, 12) * 7 % 11, segments=segments)
    annealed, plain = d.Annealed(*parts, 4, complementary=True), d.MaskedDiffusion(*parts, complementary=True)
    assert annealed.factorization == d.WholeRow()
    seen = []
    for step in range(1, 6):
        batch, same = (
            objective.noise(rows, d.Draw(0, step, range(2), 2), 11) for objective in (annealed, plain)
        )
        assert all(torch.equal(getattr(batch, name), getattr(same, name)) for name in ("tokens", "weights"))
        sees, document = batch.visibility.dense(), same.visibility.dense()
        assert torch.equal(sees.tril(), document.tril())
        assert not (sees & ~document).any()
        assert batch.attended == pytest.approx(sees.sum(-1).float().mean().item())
        alone = annealed.noise(rows[1:], d.Draw(0, step, range(1, 2), 2), 11)
        assert torch.equal(alone.visibility.dense()[0], sees[1])
        seen.append(sees.triu(1).sum().item())
    assert 0 == seen[0] < seen[1] < seen[3] < seen[4] == document.triu(1).sum()
