"""Padding, windows and the key-value caches."""

import dataclasses

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mdlm.diffusion import Blocks, NextToken, WholeRow
from mdlm.sampling import (
    Ancestral,
    Canvas,
    Confidence,
    DualCache,
    Even,
    ExactCache,
    NoCache,
    PrefixCache,
    Remasking,
    Sampler,
    Threshold,
)
from mdlm.sampling.network import DecodeRequest
from tests.sampling.toys import FACTORIZATIONS, filled, network_of, opinionated, reveal_order, tokens

MODEL = opinionated()
SHORT, LONG = [1, 2, 3], [index * 7 % 11 for index in range(20)]


@pytest.mark.parametrize("factorization", FACTORIZATIONS)
def test_a_short_prompt_has_the_same_logits_and_greedy_text_beside_a_long_one(factorization):
    def request(prompt):
        masked = np.arange(len(prompt) + 2) >= len(prompt)
        return DecodeRequest(np.array([*prompt, 0, 0]), masked, np.arange(len(masked)))

    network = network_of(MODEL, factorization)
    alone, beside = network.hidden([request(SHORT)]), network.hidden([request(SHORT), request(LONG)])[:5]
    torch.testing.assert_close(MODEL.logits(beside), MODEL.logits(alone))
    greedy, templates = Sampler(Even(), Confidence(), temperature=0), [SHORT + [None] * 8, LONG + [None] * 8]
    assert tokens(greedy, network, templates)[0] == tokens(greedy, network, templates[:1])[0]


@pytest.mark.parametrize("context", [64, 14])  # the second slides, and is no multiple of the block
@pytest.mark.parametrize("factorization", [Blocks(4), NextToken()])
@pytest.mark.parametrize(
    "sampler",
    [
        Sampler(),
        Sampler(Ancestral(20), block_size=3),
        Sampler(Threshold(0.4), Confidence()),
        Sampler(Remasking(60, cap=0.3, rescale=1)),
    ],
    ids=["default", "sub-blocks", "threshold", "remasking"],
)
@pytest.mark.slow
def test_cached_and_uncached_block_sampling_give_the_same_tokens(sampler, factorization, context):
    network = network_of(MODEL, factorization, context)
    templates = [[None] * 30, SHORT + [None] * 26, LONG + [None] * 11]
    cached, uncached = (dataclasses.replace(sampler, cache=cache) for cache in (ExactCache(), NoCache()))
    assert tokens(cached, network, templates) == tokens(uncached, network, templates)


@pytest.mark.parametrize(
    ("factorization", "cache", "widths"),
    [
        (Blocks(4), ExactCache(), [8, 4, 8, 4, 8, 4]),
        (Blocks(4), NoCache(), [8, 8, 12, 12, 16, 16]),
        (WholeRow(), ExactCache(), [16] * 6),
        (WholeRow(), PrefixCache(), [16, 12, 16, 8, 16, 4]),
        (WholeRow(), DualCache(), [16, 4, 16, 4, 16, 4]),
    ],
)
def test_a_cache_runs_only_the_positions_that_it_must(factorization, cache, widths):
    model, seen = opinionated(), []
    model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].shape[1]))
    filled(
        Sampler(Even(6), cache=cache, block_size=4), network_of(model, factorization), [[1] * 4 + [None] * 12]
    )
    assert seen == widths


@pytest.mark.parametrize("cache", [PrefixCache(), DualCache()])
def test_approximate_caches_are_exact_for_one_layer_whose_keys_see_no_other_token(cache):
    model = opinionated()
    del model.layers[1]
    sampler = Sampler(Threshold(0.5), Confidence(), NoCache(), block_size=5, guidance=1)
    templates, network = [SHORT + [None] * 17, LONG + [None] * 12], network_of(model)
    assert tokens(dataclasses.replace(sampler, cache=cache), network, templates) == tokens(
        sampler, network, templates
    )


@pytest.mark.parametrize("cache", [PrefixCache(), DualCache()])
def test_each_row_of_a_cached_batch_matches_its_result_alone(cache):
    sampler, network = Sampler(Threshold(0.4), Confidence(), cache, 6, temperature=0), network_of(MODEL)
    templates = [SHORT + [None] * 20, LONG + [None] * 15]
    assert tokens(sampler, network, templates) == [tokens(sampler, network, [t])[0] for t in templates]


@given(
    st.sampled_from([WholeRow(), Blocks(3), Blocks(16), NextToken()]),
    st.lists(st.booleans(), max_size=50),
    st.integers(1, 20),
    st.none() | st.integers(1, 30),
)
def test_spans_cover_each_mask_once_inside_a_window_that_fits_the_context(
    factorization, masked, context, size
):
    spans = list(network_of(MODEL, factorization, context).spans(np.array(masked, bool), size))
    assert [i for span in spans for i in span.decoded if masked[i]] == np.flatnonzero(masked).tolist()
    for span in spans:
        assert set(span.decoded) <= set(span.block) <= set(span.window) <= set(range(len(masked)))
        assert len(span.window) <= context


def test_a_prompt_that_ends_inside_a_block_keeps_the_blocks_where_training_had_them():
    steps, _ = reveal_order(Sampler(Even(1)), network_of(MODEL, Blocks(4)), [1] * 6 + [None] * 7)
    assert steps == [[6, 7], [8, 9, 10, 11], [12]]


@pytest.mark.parametrize("factorization", FACTORIZATIONS)
def test_a_finished_sequence_makes_room_for_the_next_and_none_changes(factorization):
    network = network_of(MODEL, factorization)
    templates = [SHORT + [None] * 2, LONG + [None] * 12, [None] * 4, SHORT + [None] * 3, [5] + [None] * 3]
    canvases = [Canvas(template, index) for index, template in enumerate(templates)]
    steps = []
    Sampler().fill(network, canvases, watchers=[lambda: steps.append(1)], batch_size=2)
    assert len(steps) == 12  # the four short ones take their turns beside the long one
    alone = [tokens(Sampler(), network, [each], first_index=index)[0] for index, each in enumerate(templates)]
    assert [canvas.tokens.tolist() for canvas in canvases] == alone


@pytest.mark.parametrize("factorization", FACTORIZATIONS)
def test_short_prompts_are_not_padded_to_a_far_longer_one(factorization):
    network = network_of(opinionated(), factorization, context=400)
    templates = [SHORT + [None] * 4, LONG * 15 + [None] * 4, [5] + [None] * 4]
    alone = [tokens(Sampler(), network, [each], first_index=index)[0] for index, each in enumerate(templates)]
    shapes = []
    network.model.embedding.register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape))
    assert tokens(Sampler(), network, templates) == alone
    assert max(batch * width for batch, width in shapes) <= len(templates[1])
