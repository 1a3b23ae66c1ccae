"""On a GPU, flex attention skips the tiles that a block mask leaves out, and does not mask the full ones."""

import numpy as np
import pytest
import torch
from torch.nn.attention.flex_attention import BlockMask

from mdlm.batch import Visibility
from mdlm.diffusion import Blocks
from mdlm.models.attention import block_mask
from tests.toys import rows_of


def of_blocks(length, block_size, documents=1):
    segments = np.sort(np.random.default_rng(0).integers(documents, size=(2, length)))
    rows = rows_of(np.zeros((2, length), int), segments=segments)
    return Blocks(block_size).batch(rows, rows.loss_mask, np.ones((2, length)), 5).visibility


def causal(length):
    turn = torch.arange(length).expand(2, -1)
    return Visibility(turn, torch.full_like(turn, length))


def arbitrary(length):
    generator = torch.Generator().manual_seed(0)
    turn, until = torch.randint(9, (2, 2, -(-length // 100)), generator=generator).repeat_interleave(100, -1)
    return Visibility(turn[:, :length], until[:, :length])


def tiles(counts, indices):
    return BlockMask.from_kv_blocks(counts, indices).to_dense().bool()


@pytest.mark.parametrize("queries", [slice(None), slice(150, 450)])
@pytest.mark.parametrize(
    "visibility", [of_blocks(512, 16), of_blocks(700, 5, 3), causal(900), arbitrary(1030)]
)
def test_the_tiles_give_the_dense_mask(visibility, queries):
    mask, dense = block_mask(visibility, queries), visibility.dense(queries)

    def spread(chosen):
        entries = chosen.repeat_interleave(128, 2).repeat_interleave(128, 3)
        return entries[:, :, : dense.shape[2], : dense.shape[3]]

    partial = tiles(mask.kv_num_blocks, mask.kv_indices)
    full = tiles(mask.full_kv_num_blocks, mask.full_kv_indices)
    assert torch.equal(spread(full) | (spread(partial) & dense), dense)
    assert not (partial & full).any()
    assert torch.equal(tiles(mask.q_num_blocks, mask.q_indices), partial.mT)


def test_block_diffusion_skips_most_tiles():
    mask = block_mask(of_blocks(2048, 16))
    # Of 32 × 32: two triangles of clean keys, and the noisy keys' diagonal for both halves of the queries.
    assert mask.to_dense()[0].sum() == 2 * 136 + 2 * 16
    assert mask.full_kv_num_blocks[0].sum() == 2 * 120
