"""Paces, orders, batches and end tokens."""

import dataclasses

import numpy as np
import pytest
import torch

from mdlm.config.command import CONF
from mdlm.config.instantiate import instantiate
from mdlm.diffusion import Blocks, NextToken
from mdlm.errors import UserError
from mdlm.sampling import Ancestral, Canvas, Confidence, Entropy, Even, Margin, Random, Sampler, Threshold
from mdlm.sampling.canvas import entropy
from tests.sampling.toys import (
    FACTORIZATIONS,
    Table,
    config_of,
    filled,
    network_of,
    opinionated,
    reveal_order,
    tokens,
)

MODEL = opinionated()
OPTIONS = sorted(path.stem for path in (CONF / "sampler").glob("*.yaml") if path.stem != "default")
SHORT, LONG = [1, 2, 3], [index % 11 for index in range(20)]


def configured(*overrides):
    return instantiate(config_of("sample", *overrides)["sampler"], "sampler")


def test_the_default_is_the_same_in_python_and_on_the_command_line():
    assert configured() == configured("sampler=first_hitting") == Sampler()


@pytest.mark.parametrize("factorization", FACTORIZATIONS)
@pytest.mark.parametrize("option", OPTIONS)
@pytest.mark.slow
def test_a_sample_depends_on_its_seed_and_index_and_not_on_its_neighbours(option, factorization):
    sampler, network = configured(f"sampler={option}"), network_of(MODEL, factorization, context=24)
    templates = [SHORT + [None] * 9, LONG + [None] * 14, [None] * 7, [None] * 7]
    together = tokens(sampler, network, templates, seed=5)
    assert together == [
        tokens(sampler, network, [t], seed=5, first_index=i)[0] for i, t in enumerate(templates)
    ]
    assert (together[0][:3], together[1][:20]) == (SHORT, LONG)
    assert together[2] != together[3]
    assert together != tokens(sampler, network, templates, seed=6)


@pytest.mark.parametrize(
    ("order", "expected"), [(Confidence, [0, 1, 2]), (Margin, [1, 0, 2]), (Entropy, [2, 0, 1])]
)
def test_orders_rank_by_their_own_measure(order, expected):
    table = [[0.6, 0.3, 0.05, 0.05], [0.58, 0.14, 0.14, 0.14], [0.51, 0.49, 0, 0]]
    steps, _ = reveal_order(
        Sampler(Even(), order(), block_size=None, temperature=0), network_of(Table(table)), [None] * 3
    )
    assert steps == [[position] for position in expected]


def test_confidence_is_the_drawn_candidates_probability_before_temperature():
    logits = torch.tensor([[0.7, 0.3]]).log()
    assert Confidence().scores(logits, torch.tensor([1])).item() == pytest.approx(0.3)


def test_even_steps_reveal_the_remainder_first():
    steps, _ = reveal_order(Sampler(Even(4), block_size=None), network_of(MODEL), [None] * 10)
    assert [len(step) for step in steps] == [3, 3, 2, 2]


def test_ancestral_steps_that_change_nothing_cost_no_forward_pass():
    model = Table([[0.5, 0.5]])
    canvases = filled(Sampler(Ancestral(100_000)), network_of(model), [[None] * 12] * 8)
    assert len(model.inputs) == 12 == max(canvas.passes for canvas in canvases)


@pytest.mark.parametrize("order", [Random(), Confidence()])
def test_blocks_finish_left_to_right_and_leave_no_mask(order):
    # The model is surest of the last positions, which must wait for their block all the same.
    table = [[sure, 1 - sure] for sure in np.linspace(0.5, 0.99, 33).tolist()]
    sampler = Sampler(Even(15), order, block_size=8, temperature=0)
    steps, canvas = reveal_order(sampler, network_of(Table(table)), [0] * 3 + [None] * 30)
    assert [{(position - 3) // 8 for position in step} for step in steps] == [{b // 4} for b in range(15)]
    assert not canvas.masked.any()


def test_threshold_reveals_all_that_reach_it_at_once():
    table = [[0.95, 0.05], [0.6, 0.4], [0.92, 0.08], [0.7, 0.3]]
    sampler = Sampler(Threshold(0.9), Confidence(), temperature=0)
    assert reveal_order(sampler, network_of(Table(table)), [None] * 4)[0] == [[0, 2], [3], [1]]


def test_threshold_that_nothing_reaches_still_reveals_a_token_in_every_sequence():
    model = Table([[0.25] * 4])
    canvases = filled(
        Sampler(Threshold(0.99), Confidence()), network_of(model), [[None] * 9, [1] + [None] * 5]
    )
    assert [canvas.passes for canvas in canvases] == [9, 5]


@pytest.mark.parametrize("option", OPTIONS)
def test_a_finished_sequence_stays_as_it_is_while_another_completes(option):
    templates = [[1, None, 3], [4] + [None] * 20 + [5], [6, 7]]
    one, twenty, none = filled(configured(f"sampler={option}"), network_of(MODEL), templates)
    assert (one.tokens[[0, 2]].tolist(), twenty.tokens[[0, 21]].tolist()) == ([1, 3], [4, 5])
    assert (one.passes, none.passes, none.tokens.tolist()) == (1, 0, [6, 7])


EOS = 2
SUREST_OF_THE_END = [[0.7, 0.3, 0], [0.3, 0.7, 0], [0.6, 0.4, 0], [0, 0, 1.0]]


@pytest.mark.parametrize("temperature", [0, 1])
def test_an_end_token_can_be_drawn_but_is_revealed_last(temperature):
    network = network_of(Table(SUREST_OF_THE_END), stop_ids=(EOS,))
    sampler = Sampler(Even(), Confidence(), temperature=temperature, stop_at_eos=False)
    assert reveal_order(sampler, network, [None] * 4)[0][0] == [3]
    for order in (Confidence(), Random()):
        steps, canvas = reveal_order(
            dataclasses.replace(sampler, order=order, eos_last=True), network, [None] * 4
        )
        assert (steps[-1], canvas.tokens[3]) == ([3], EOS)


class Padded(Table):
    """Like a model tuned on padded answers: sure that the last position, and one before an end, is an end."""

    def __init__(self):
        super().__init__([[0.7, 0.3, 0], [0, 0, 1.0]])

    def forward(self, tokens, positions=None, mask=None, caches=None):
        before_an_end = torch.nn.functional.pad(tokens[:, 1:] == EOS, (0, 1), value=True)
        return torch.nn.functional.one_hot(before_an_end.long(), 2).float()


@pytest.mark.parametrize(("cure", "length"), [({}, 0), ({"eos_last": True}, 127), ({"block_size": 16}, 112)])
def test_blocks_or_ranking_the_end_last_keep_padding_from_taking_over_an_answer(cure, length):
    sampler = Sampler(Even(), Confidence(), **{"block_size": None, **cure})
    (answer,) = tokens(sampler, network_of(Padded(), context=256, stop_ids=(EOS,)), [[None] * 128])
    assert len(answer) == length


def test_stopping_cuts_at_the_first_generated_end_and_skips_the_blocks_after_it():
    network = network_of(Table([[1.0, 0, 0]] * 5 + [[0, 0, 1.0]] * 35), stop_ids=(EOS,))
    (canvas,) = filled(Sampler(block_size=4), network, [[EOS, 1] + [None] * 38])
    assert (canvas.tokens.tolist(), canvas.passes) == ([EOS, 1, 0, 0, 0], 4)
    assert len(tokens(Sampler(stop_at_eos=False), network, [[None] * 40])[0]) == 40


def test_the_default_keeps_the_models_entropy_where_confidence_order_collapses():
    probabilities = [0.4, 0.2, 0.2, 0.2]
    network, true = (
        network_of(Table([probabilities]), context=256),
        -sum(p * np.log(p) for p in probabilities),
    )
    assert entropy(filled(configured(), network, [[None] * 256])[0].tokens) == pytest.approx(true, abs=0.06)
    assert entropy(filled(configured("sampler=confidence"), network, [[None] * 256])[0].tokens) < true / 4


@pytest.mark.parametrize("cache", ["none", "dual"])
def test_guidance_pushes_the_logits_away_from_those_with_the_prompt_masked(cache):
    prompts = [[index, 5, (3 * index) % 11][: 2 + index % 2] for index in range(11)]

    def greedy(prompt, weight):
        rows = torch.tensor([[*prompt, 11], [11] * (len(prompt) + 1)])
        given, masked = MODEL.logits(MODEL(rows))[:, -1]
        return (masked + (1 + weight) * (given - masked)).argmax().item()

    sampler = configured("sampler.guidance=3", "sampler.temperature=0", f"sampler/cache={cache}")
    guided = [row[-1] for row in tokens(sampler, network_of(MODEL), [[*prompt, None] for prompt in prompts])]
    assert guided == [greedy(prompt, 3) for prompt in prompts] != [greedy(prompt, 0) for prompt in prompts]


@pytest.mark.parametrize("factorization", [Blocks(4), NextToken()])
def test_a_left_to_right_model_refuses_gaps_and_guidance(factorization):
    with pytest.raises(UserError, match="cannot fill a gap"):
        filled(Sampler(), network_of(MODEL, factorization), [[1, None, 2]])
    with pytest.raises(UserError, match=r"sampler\.guidance"):
        filled(Sampler(guidance=1), network_of(MODEL, factorization), [[1, None]])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["sampler=threshold", "sampler/order=random"], "needs scores"),
        (["sampler.cache=dual"], "Write sampler/cache=dual"),
        (["sampler.top_p=0"], "sampler.top_p=0"),
        (["sampler.temperature=-1"], "sampler.temperature=-1"),
        (["sampler.pace.steps=0"], "sampler.pace.steps=0"),
        (["sampler=threshold", "sampler.pace.steps=4"], "Unknown key sampler.pace.steps"),
    ],
)
def test_impossible_settings_are_refused_by_name(overrides, message):
    with pytest.raises(UserError, match=message):
        configured(*overrides)


@pytest.mark.parametrize(("ids", "nats"), [([], 0), ([7] * 9, 0), ([1, 2, 3, 3], 1.5 * np.log(2))])
def test_entropy_is_that_of_a_samples_token_frequencies(ids, nats):
    assert entropy(np.array(ids)) == pytest.approx(nats)


def test_a_diverged_model_gives_no_sample():
    with pytest.raises(UserError, match="not finite"):
        filled(Sampler(), network_of(Table([[float("nan"), 1.0]])), [[None]])


@pytest.mark.parametrize(("text", "canvas", "passes"), [(3, 16, 1), (15, 24, 2), (30, 40, 4), (99, 60, 6)])
def test_a_canvas_grows_until_it_ends_in_padding_or_has_no_room(text, canvas, passes):
    model = Table([[1.0, 0.0]] * (1 + text) + [[0.0, 1.0]] * 64)
    grown = Canvas([0], room=60)
    Sampler(Even(steps=1)).fill(network_of(model, stop_ids=(1,)), [grown])
    assert (model.inputs[-1].shape[1], grown.passes) == (1 + canvas, passes + 1)
    assert (len(grown), grown.has_ended) == (1 + min(text, 60), text < 60)


def test_a_text_that_was_expected_to_end_and_did_not_goes_on():
    network = network_of(Table([[1.0, 0.0]] * 17 + [[0.0, 1.0]] * 47), stop_ids=(1,))
    network.model.table.data[:, 13:17] = torch.tensor([[0.45], [0.55]]).log()
    canvases = [Canvas([0], index, room=60) for index in range(99)]
    Sampler(Even(steps=1)).fill(network, canvases)
    assert all(canvas.has_ended for canvas in canvases)
    assert {len(canvas) for canvas in canvases} == {13, 14, 15, 16, 17}
