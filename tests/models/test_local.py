import numpy as np
import pytest
import torch
from torch.nn import functional as F

import mdlm
from mdlm import sampling
from mdlm.batch import Visibility
from mdlm.errors import UserError
from mdlm.models import LocalTransformer
from mdlm.models.attention import block_mask, dense_mask
from mdlm.models.local import ShortConvolution, _seen
from mdlm.vocabulary import Vocabulary
from tests.toys import spec_of, train


def test_the_convolution_is_torchs_depthwise_one():
    generator, convolution = torch.Generator().manual_seed(0), ShortConvolution(6, reach=2)
    convolution.taps.data, x = (
        torch.randn(5, 6, generator=generator),
        torch.randn(2, 9, 6, generator=generator),
    )
    expected = x + F.conv1d(x.mT, convolution.taps.T[:, None], padding=2, groups=6).mT
    torch.testing.assert_close(convolution(x, None), expected)


def test_packed_documents_come_out_as_they_do_alone():
    model = LocalTransformer(
        Vocabulary(7, 7), 16, layers=3, heads=2, ff_dim=24, attention_every=3, embedding_std=1
    )
    model.initialise(seed=0)
    tokens = torch.from_numpy(np.random.default_rng(0).integers(8, size=(2, 12)))
    segments = torch.tensor([[0] * 5 + [1] * 7, [0] * 12], dtype=torch.int32)
    visibility = Visibility(segments, segments)
    packed = model(tokens, mask=dense_mask(visibility))
    alone = [model(part[None])[0] for part in (tokens[0, :5], tokens[0, 5:], tokens[1])]
    torch.testing.assert_close(packed.flatten(0, 1), torch.cat(alone))
    assert torch.equal(*(_seen(tokens, 2, kind(visibility)) for kind in (dense_mask, block_mask)))
    assert [layer.attention is not None for layer in model.layers] == [False, True, False]


def test_the_speedrun_trains_and_samples_but_not_from_part_of_a_row(tmp_path):
    train(tmp_path, "recipe=speedrun")
    lm = mdlm.load(tmp_path)
    assert isinstance(lm.network.model, LocalTransformer)
    prompts, greedy = ["a", "to be or"], sampling.Sampler(order=sampling.Confidence(), temperature=0)
    assert lm.generate_all(prompts, 6, 0, greedy) == [lm.generate_all([p], 6, 0, greedy)[0] for p in prompts]
    with pytest.raises(UserError, match="sampler/cache=exact"):
        spec_of("sampler/cache=dual", "sampler.block_size=4").sampler.check(lm.network)
    for objective in ("block", "autoregressive"):
        with pytest.raises(UserError, match="objective=mdlm"):
            spec_of("model=local", f"objective={objective}")
