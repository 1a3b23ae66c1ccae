"""The network that reads t: its bound against exact integration, and what each way of training touches."""

import itertools
import math

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import mdlm
from mdlm import diffusion
from mdlm.checkpoint.model import meta_model
from mdlm.data.tokenizer import ByteTokenizer
from mdlm.diffusion import Blocks, Draw, WholeRow
from mdlm.diffusion.banded import Bands
from mdlm.errors import UserError
from mdlm.evals.bound import NATS, BoundEstimator
from mdlm.lm import LanguageModel
from mdlm.models import Denoiser, Role
from mdlm.models.banded import BandedTransformer
from mdlm.sampling import DualCache, Sampler
from mdlm.tracking import read_metrics
from mdlm.training import dry_run
from mdlm.vocabulary import Vocabulary
from tests.toys import full_size_spec, rows_of, scorer_of, spec_of, toy_model, train, weights_of

pytestmark = pytest.mark.slow

BANDED = ["model=torchdiff", "model.head_dim=6", "model.layers=1"]
CANVASES = ["objective=block", "objective.block_size=5"]
ROW = [0, 3, 1, 1, 2]


class Clock(Denoiser):
    """Sure of itself when t agrees with the masks that it sees, and lost otherwise: a wrong t shows at once."""

    adapt_objective = BandedTransformer.adapt_objective
    mask_count_sampler = BandedTransformer.mask_count_sampler

    def __init__(self, bands):
        super().__init__(Vocabulary(5, 5))
        self.inner = toy_model(sharpness=3)
        self.bands = Bands(bands)

    def forward(self, tokens, positions=None, mask=None, caches=None, time=None):
        sees = torch.ones(1, *tokens.shape[1:] * 2) if mask is None else mask[:, 0].float()
        share = (sees @ (tokens == 5).float()[..., None]) / sees.sum(-1, keepdim=True)
        error = share - torch.tensor(time).float()[:, None, None]
        return self.inner(tokens, positions, mask) * (0.1 + 3 * error.abs())

    def head(self):
        return self.inner.head()


@torch.no_grad()
def integrated_nelbo(model, block_size, low=0.0, high=1.0):
    """The integral over t of 1/t times the loss of every mask of every block, each with its probability."""
    nodes, weights = np.polynomial.legendre.leggauss(200)
    t, weights, total = low + (high - low) * (nodes + 1) / 2, (high - low) * weights / 2, 0.0
    for start in range(0, len(ROW), block_size):
        clean = torch.tensor(ROW[: start + block_size])
        block, n = torch.arange(len(clean)) // block_size, len(clean) - start
        for k in range(1, n + 1):
            for chosen in map(list, itertools.combinations(range(start, len(clean)), k)):
                noisy = clean.clone()
                noisy[chosen] = 5
                hidden = model(noisy.expand(len(t), -1), mask=(block <= block[:, None])[None, None], time=t)
                nats = -model.logits(hidden).log_softmax(-1)[:, chosen, clean[chosen]].sum(1).numpy()
                total += (weights * t**k * (1 - t) ** (n - k) / t * nats).sum()
    return total


@pytest.mark.parametrize(("bands", "block_size"), [(1, 5), (3, 5), (3, 3), (2, 1)])
def test_validation_estimates_the_bound_of_a_network_that_reads_t(bands, block_size):
    model, factorization = Clock(bands), WholeRow() if block_size == 5 else Blocks(block_size)
    estimator = BoundEstimator(scorer_of(model), factorization, draws=4)
    nats = estimator.tally(rows_of([ROW] * 600), np.arange(600), batch_size=500)[:, NATS]
    exact, stderr = integrated_nelbo(model, block_size), nats.std() / math.sqrt(len(nats))
    assert abs(nats.mean() - exact) < 3 * stderr < 0.04 * exact


def test_the_masked_share_in_place_of_t_would_not_give_that_bound():
    model = Clock(1)
    exact, forward = integrated_nelbo(model, 5), model.forward
    model.forward = lambda tokens, *rest, time: forward(tokens, *rest, time=(tokens == 5).numpy().mean(1))
    estimator = BoundEstimator(scorer_of(model), WholeRow(), draws=200)
    assert estimator.tally(rows_of(ROW), np.arange(1), 200)[0, NATS] < 0.8 * exact


@pytest.mark.parametrize(("schedule", "block_size"), [(diffusion.Linear(), None), (diffusion.Cosine(), 3)])
def test_a_step_estimates_the_part_of_the_bound_that_lies_in_its_band(schedule, block_size):
    model, count = Clock(3), 2000
    whole = diffusion.MaskedDiffusion(schedule, diffusion.Stratified(), diffusion.Elbo(), block_size)
    for step, (low, high) in {3: (2 / 3, 1), 4: (1 / 3, 2 / 3), 5: (0, 1 / 3)}.items():
        batch = model.adapt_objective(whole).noise(
            rows_of([ROW] * count), Draw(0, step, range(count), count), 5
        )
        assert set(model.bands.of(batch.time.astype(np.float32))) == {step % 3}
        with torch.no_grad():
            nats = np.bincount(batch.scored // batch.tokens.shape[1], scorer_of(model)(batch)[1], count)
        exact = 3 * integrated_nelbo(model, block_size or 5, low, high)
        assert abs(nats.mean() - exact) < 3 * nats.std() / math.sqrt(count) < 0.35 * exact


def test_the_default_sizes_and_initial_weights_are_torchdiffs():
    model = meta_model(full_size_spec("model=torchdiff").config["model"], Vocabulary(49_152, 49_151))
    unused_heads = 2 * 512 + 5 * 1024
    assert sum(parameter.numel() for parameter in model.parameters()) == 111_887_104 - unused_heads
    specs = model.specs()
    assert {name.split(".", 2)[2] for name, spec in specs.items() if spec.role is Role.HIDDEN} == {
        f"{name}.weight" for name in ("attention.qkv", "attention.out", "mlp.gate_up", "mlp.down")
    }
    stds = {"times.0.first": 1 / 16, "layers.0.attention.out": 512**-0.5 / 6, "layers.0.modulation": 0}
    assert {name: specs[f"{name}.weight"].std for name in stds} == pytest.approx(stds)
    bias = specs["layers.0.modulation.bias"].initial(0, "", range(6 * 512))
    assert bias.view(6, 512).mean(1).tolist() == [0, 0, 1, 0, 0, 1]


@pytest.mark.parametrize("factorization", [WholeRow(), Blocks(4)])
def test_sampling_tells_the_masked_share_and_rows_do_not_depend_on_their_batch(factorization):
    model, told = BandedTransformer(Vocabulary(9, 9), 16, 3, 1, 2, 6, 24), []
    model.initialise(0)
    lm, prompts = LanguageModel(model, factorization, None, 32), ["1 2 3 4", "5", "6 7"]
    together = lm.generate_all(prompts, 8)
    lm.batch_size = 1
    assert lm.generate_all(prompts, 8) == together
    model.register_forward_pre_hook(lambda _, args, named: told.append(named["time"][0]), with_kwargs=True)
    lm.generate(prompts[0], 8)
    assert told == (
        [k / 12 for k in range(8, 0, -1)] if factorization == WholeRow() else [1, 0.75, 0.5, 0.25] * 2
    )
    with pytest.raises(UserError, match="cannot be cached"):
        lm.generate("1", 8, sampler=Sampler(cache=DualCache()))


def test_one_band_trains_alone_over_a_frozen_pretrained_embedding(tmp_path, caplog):
    size = ByteTokenizer().vocab_size
    save_file(
        {"model.embed_tokens.weight": (given := torch.randn(size, 16) / 9)}, tmp_path / "model.safetensors"
    )
    keys = [*BANDED, "model.train_band=1", f"model.embedding_from={tmp_path}", "model.train_embedding=false"]
    keys += ["model.shared_conditioning=false", "trainer.steps=3"]
    train(tmp_path / "run", *keys)
    trained = mdlm.load(tmp_path / "run").model
    assert "run trained only noise band 1" in caplog.text
    start = spec_of(*keys).meta_model.to_empty(device="cpu")
    start.initialise(0)
    moved = {
        name for name, weight in trained.named_parameters() if not weight.equal(start.get_parameter(name))
    }
    assert moved == {name for name, _ in trained.named_parameters() if name.split(".")[1] == "1"}
    assert trained.embedding.weight[:size].equal(given)
    train(tmp_path / "run", *keys, "model.train_embedding=true", "trainer.steps=4", "allow_changes=true")
    assert not mdlm.load(tmp_path / "run").model.embedding.weight[:size].equal(given)
    with pytest.raises(UserError, match=r"embedding of \(\d+, 16\)"):
        BandedTransformer(trained.vocabulary, 20, 1, 1, 1, 2, 2, embedding_from=str(tmp_path)).initialise(0)


def test_a_run_resumes_bit_for_bit_before_every_band_has_trained(tmp_path):
    keys = [*BANDED, *CANVASES, "save.every=1", "save.keep=9", "trainer.steps=4"]
    watched = ["diagnostics=[layers,reconstruction]", "trainer.prompts=[to]", "trainer.sample_length=6"]
    train(tmp_path / "whole", *keys, *watched)
    train(tmp_path / "resumed", *keys, f"resume_from={tmp_path}/whole/checkpoints/step_00000001")
    assert weights_of(tmp_path / "resumed") == weights_of(tmp_path / "whole")
    assert read_metrics(tmp_path / "whole")[-1]["train/skipped_steps"] == 0


def test_a_dry_run_measures_it(caplog):
    with caplog.at_level("INFO"):
        dry_run.show_plan(spec_of(*BANDED, *CANVASES, "dry_run=true", "hardware=a100x4"))
    assert "GiB of tensors at the peak" in caplog.text


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("objective=autoregressive", "does not tell it"),
        ("objective.complementary=true", "outside a step's noise band"),
        ("tweaks=mask_first", "tweaks would falsify"),
        ("model.train_band=3", "Choose from 0 to 2"),
        ("model.head_dim=7", "odd"),
    ],
)
def test_what_cannot_work_is_refused(mistake, message):
    with pytest.raises(UserError, match=message):
        spec_of(*BANDED, mistake)
