"""The last layer at the scored positions alone, and attention that skips what is hidden or not read."""

from unittest import mock

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from mdlm.diffusion import Blocks, NextToken, WholeRow
from mdlm.models import sparse_attention
from mdlm.models.attention import attend
from tests.toys import rows_of, toy_model

LENGTH = 600  # long enough to be skipped in, and no multiple of a tile
SEGMENTS = np.arange(LENGTH) // np.array([[70], [LENGTH]])


def mask_of(factorization):
    rows = rows_of(np.zeros((2, LENGTH), int), segments=SEGMENTS)
    return factorization.batch(rows, rows.loss_mask, np.ones((2, LENGTH)), 1).visibility.dense()


@pytest.mark.parametrize("factorization", [None, WholeRow(), Blocks(16), NextToken()])
@pytest.mark.parametrize("is_partly_read", [False, True])
def test_results_and_gradients_are_those_of_the_whole_formula(factorization, is_partly_read):
    mask = factorization and mask_of(factorization)
    length = LENGTH if mask is None else mask.shape[-1]
    generator = torch.Generator().manual_seed(0)
    q, k, v, upstream = (torch.randn(2, heads, length, 4, generator=generator) for heads in (4, 2, 2, 4))
    wanted = (
        torch.rand(2, length, generator=generator) < torch.tensor([[0.6], [0]]) if is_partly_read else None
    )
    if is_partly_read:
        upstream *= wanted[:, None, :, None]
    inputs = [each.requires_grad_() for each in (q, k, v)]
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        expected = F.scaled_dot_product_attention(*inputs, mask, enable_gqa=True)
    found = attend(*inputs, mask, wanted)
    torch.testing.assert_close(found * upstream, expected * upstream)
    torch.testing.assert_close(*(torch.autograd.grad(out, inputs, upstream) for out in (found, expected)))


def test_most_scores_of_a_block_mask_are_never_computed():
    q = torch.zeros(2, 1, 2 * LENGTH, 4)
    kernel = mock.Mock(wraps=sparse_attention._forward_kernel)
    with mock.patch.object(sparse_attention, "_forward_kernel", kernel):
        attend(q, q, q, mask_of(Blocks(16)))
    scores = sum(call.args[0].shape[2] * call.args[1].shape[2] for call in kernel.call_args_list)
    assert 0 < scores < 0.45 * 2 * (2 * LENGTH) ** 2


@pytest.mark.parametrize("length", [6, LENGTH])
@pytest.mark.parametrize("options", [{}, {"convolution_reach": 1}, {"kv_heads": 1}])
def test_the_last_mlp_runs_only_where_it_is_scored_and_the_gradient_is_the_same(options, length):
    model = toy_model(**options)
    tokens = torch.from_numpy(np.random.default_rng(0).integers(6, size=(2, length)))
    scored = torch.tensor([length + 2, 1, 4, 0, 0])
    expected = model(tokens).flatten(0, 1)[scored]
    shapes = []
    model.layers[-1].mlp.register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape))
    found = model.hidden_at(scored, tokens, None, None)
    assert shapes == [(5, 16)]
    torch.testing.assert_close(found, expected)
    gradients = (torch.autograd.grad(out.sin().sum(), list(model.parameters())) for out in (found, expected))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)
