import numpy as np
import pytest
import torch

from mdlm import diffusion as d
from mdlm.models.attention import block_mask
from mdlm.sampling import DualCache, NoCache, Sampler
from tests.sampling.toys import network_of, tokens
from tests.toys import rows_of, toy_model

TOKENS = np.arange(24).reshape(2, 12) * 7 % 11
SEGMENTS = np.array([[0] * 5 + [1] * 7, [0] * 8 + [1] * 3 + [2]])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("size", [12, 4, 1])
@torch.no_grad()
def test_packed_sequences_read_the_output_before_each_token_in_its_own_document(size):
    """Against an unshifted model that is given one document at a time, up to the block's end."""
    plain, shifted, masked = toy_model(11), toy_model(11, shift=True), TOKENS % 3 > 0
    factorization = d.WholeRow() if size == 12 else d.Blocks(size)
    batch = factorization.batch(rows_of(TOKENS, segments=SEGMENTS), masked, TOKENS, mask_id=11)
    expected = []
    for row, at in zip(*np.nonzero(masked), strict=True):
        block = np.arange(12) // size
        seen = np.flatnonzero((SEGMENTS[row] == SEGMENTS[row, at]) & (block <= block[at]))
        noisy = np.where(masked[row] & (block == block[at]), 11, TOKENS[row])[seen]
        sees = torch.tensor(block[seen] <= block[seen, None])
        expected.append(plain(torch.tensor(noisy)[None], mask=sees)[0, max(at - seen[0] - 1, 0)])
    for mask in (batch.visibility.dense(), block_mask(batch.visibility)):
        hidden = shifted(batch.tokens, batch.positions, mask).flatten(0, 1)[batch.scored[: len(expected)]]
        torch.testing.assert_close(hidden, torch.stack(expected), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("factorization", [d.WholeRow(), d.Blocks(4), d.Blocks(1)])
def test_caches_and_padding_change_no_sample(factorization):
    """With one layer, keys depend on their own token alone, so even the dual cache is exact."""
    prompts = [[3, 1, 4, 1, 5, 9, 2, *[None] * 13], [2, *[None] * 6], [None] * 9]
    for layers, sampler in ((2, Sampler(block_size=4)), (1, Sampler(block_size=4, cache=DualCache()))):
        network = network_of(toy_model(11, sharpness=3, layers=layers, shift=True), factorization, context=16)
        plain = Sampler(block_size=4, cache=NoCache())
        alone = [tokens(plain, network, [prompt], first_index=i)[0] for i, prompt in enumerate(prompts)]
        assert tokens(sampler, network, prompts) == alone
