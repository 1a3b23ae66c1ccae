"""Updates that are shared among tokens which are spelt alike."""

import pytest
import torch

from mdlm import optim
from mdlm.errors import UserError
from tests.toys import spec_of, toy_model

TEXTS = [" lord", "Lord", " lords", "xyz", "\n"]


def optimizer_of(model, scale):
    groups = optim.parameter_groups(model, optim.WholeMatrices(), token_texts=lambda: TEXTS)
    return optim.AdamW(groups, lr=0.01, spelling_lr_scale=scale)


def test_a_token_moves_as_if_its_embedding_were_a_sum_over_its_classes():
    """With a gradient for one token alone, a class's moments are exactly those of a vector of its own."""
    model = toy_model()
    optimizer = optimizer_of(model, 0.5)
    start = model.head().detach().clone()
    alone = torch.zeros(16, requires_grad=True)
    reference = torch.optim.Adam([alone], lr=0.01, betas=(0.9, 0.95))
    for seed in range(3):
        alone.grad = torch.randn(16, generator=torch.Generator().manual_seed(seed))
        model.head().grad = torch.zeros_like(start).index_copy(0, torch.tensor([0]), alone.grad[None])
        reference.step()
        optimizer.step()
    # " lord" has six classes. "Lord" shares its word, its stem and both endings, and " lords" its space and stem.
    shares = torch.tensor([1 + 0.5 * 6, 0.5 * 4, 0.5 * 2, 0, 0, 0])
    torch.testing.assert_close(model.head() - start, shares[:, None] * alone)


@pytest.mark.parametrize("steps_before", [0, 1])
def test_a_skipped_step_moves_nothing(steps_before):
    model = toy_model()
    optimizer = optimizer_of(model, 0.5)
    model.head().grad = torch.ones_like(model.head())
    for _ in range(steps_before):
        optimizer.step()
    before = model.head().detach().clone()
    model.head().grad.fill_(torch.nan)
    optimizer.found_inf = torch.ones(())
    optimizer.step()
    assert torch.equal(model.head(), before)


def test_bare_ids_have_no_spelling(tmp_path):
    (torch.arange(900) % 50).numpy().astype("u2").tofile(tmp_path / "ids.bin")
    keys = [f"data.path={tmp_path}/ids.bin", "data.vocab_size=50", "data.dtype=uint16"]
    with pytest.raises(UserError, match="needs each token's text"):
        spec_of(*keys, "optimizer.spelling_lr_scale=0.5")
