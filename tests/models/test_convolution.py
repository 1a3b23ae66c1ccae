"""The transformer's short convolutions, and its layers without attention."""

import json
import shutil

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import mdlm
from mdlm import export, sampling
from mdlm.batch import Visibility
from mdlm.config.command import compose
from mdlm.config.stored import read_config
from mdlm.diffusion import Blocks
from mdlm.errors import UserError
from mdlm.lm import LanguageModel
from mdlm.models.attention import block_mask, dense_mask, visible_neighbours
from mdlm.models.layers import ShortConvolution
from mdlm.tracking import read_metrics
from tests.toys import ROOT, spec_of, toy_model, train, train_as_typed

STORED = ROOT / "tests/released/v1-local"


def test_the_convolution_is_torchs_depthwise_one():
    generator = torch.Generator().manual_seed(0)
    convolution = ShortConvolution(6, reach=2)
    convolution.taps.data = torch.randn(5, 6, generator=generator)
    x = torch.randn(2, 9, 6, generator=generator)
    expected = x + F.conv1d(x.mT, convolution.taps.T[:, None], padding=2, groups=6).mT
    torch.testing.assert_close(convolution(x, None), expected)


def test_packed_documents_come_out_as_they_do_alone():
    model = toy_model(7, layers=3, attention_every=3, convolution_reach=2)
    tokens = torch.from_numpy(np.random.default_rng(0).integers(8, size=(2, 12)))
    segments = torch.tensor([[0] * 5 + [1] * 7, [0] * 12], dtype=torch.int32)
    visibility = Visibility(segments, segments)
    packed = model(tokens, mask=dense_mask(visibility))
    alone = [model(part[None])[0] for part in (tokens[0, :5], tokens[0, 5:], tokens[1])]
    torch.testing.assert_close(packed.flatten(0, 1), torch.cat(alone))
    assert torch.equal(
        *(visible_neighbours(tokens, 2, kind(visibility)) for kind in (dense_mask, block_mask))
    )
    assert [layer.attention is not None for layer in model.layers] == [False, True, False]


def test_without_convolutions_layers_that_lack_attention_keep_the_cache_exact():
    lm = LanguageModel(toy_model(11, sharpness=3, layers=3, attention_every=2), Blocks(4), None, 16)
    uncached = sampling.Sampler(cache=sampling.NoCache())
    assert lm.generate("1 2", 12) == lm.generate("1 2", 12, sampler=uncached)


@pytest.mark.slow
def test_the_local_model_trains_and_samples_but_not_from_part_of_a_sequence(tmp_path, caplog):
    train(tmp_path / "run", "model=local")
    lm = mdlm.load(tmp_path / "run")
    prompts = ["a", "to be or"]
    greedy = sampling.Sampler(order=sampling.Confidence(), temperature=0)
    assert lm.generate_all(prompts, 6, 0, greedy) == [lm.generate_all([p], 6, 0, greedy)[0] for p in prompts]
    with pytest.raises(UserError, match=r"convolutions.*sampler/cache=exact"):
        spec_of("sampler/cache=dual", "sampler.block_size=4").sampler.check(lm.network)

    export.main(
        compose("export", [f"checkpoint={tmp_path}/run", f"output={tmp_path}/export", "dtype=float32"])
    )
    assert "model.convolution_reach=2" in caplog.text
    assert not list((tmp_path / "export").glob("*.py"))
    assert torch.equal(mdlm.load(tmp_path / "export").logits([[1, 2, 3]]), lm.logits([[1, 2, 3]]))


@pytest.mark.slow
def test_a_run_of_release_0_1_opens_continues_and_is_learned_again(tmp_path):
    expected = json.loads((STORED / "results.json").read_text())
    run = shutil.copytree(STORED / "run", tmp_path / "run")
    logits = mdlm.load(run).logits([[*b"To be, or not"]])[0, :, 32:40]
    torch.testing.assert_close(logits, torch.tensor(expected["logits"]))

    _, _, *typed, _, _ = json.loads((run / "run.json").read_text())["starts"][0]["command"]
    model = read_config(run)["model"]
    train_as_typed(f"run_dir={run}", "trainer.steps=5")
    train_as_typed(*typed, f"run_dir={tmp_path / 'new'}", "trainer.steps=5", "recipe=shakespeare")
    assert read_config(tmp_path / "new")["model"] == model
    for folder in (run, tmp_path / "new"):
        losses = [record["train/loss"] for record in read_metrics(folder)]
        assert losses == pytest.approx(expected["losses"], rel=1e-5)
