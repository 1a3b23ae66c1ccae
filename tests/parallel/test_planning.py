"""Choosing kernels and micro-batches, and planning without hardware."""

import logging
import re

import pytest
import torch

from experiments.scaling import measure
from mdlm.errors import UserError
from mdlm.loss import CutCrossEntropy
from mdlm.parallel import execution, kernels
from mdlm.parallel.world import World
from mdlm.run import dry, rank
from tests.toys import run_command, setup_of

CPU = World(torch.device("cpu"))


@pytest.fixture
def warnings(monkeypatch):
    found = []
    monkeypatch.setattr(logging.getLogger(kernels.__name__), "warning", found.append)
    return found


def kernels_for(*overrides, as_if="cuda"):
    """Hope for what that device would get, then try it here."""
    setup = setup_of(*overrides)
    hoped = execution.Execution(torch.bfloat16, "none", 64)
    hoped = execution.with_hoped_kernels(hoped, setup.hardware, setup.workload(setup.make_stream()), as_if)
    return execution.with_working_kernels(hoped, setup.hardware, CPU, setup.blueprint)


def test_an_adapter_that_agrees_is_kept(warnings):
    pytest.importorskip("cut_cross_entropy")
    assert kernels_for().cut_loss
    assert not kernels_for("hardware.deterministic=true").cut_loss
    assert not warnings


def test_an_adapter_that_disagrees_is_dropped_or_refused(monkeypatch, warnings):
    def wrong(self, hidden, matrix, targets, weights):
        losses = torch.nn.functional.cross_entropy(hidden.float() @ matrix.T, targets, reduction="none")
        return 1.1 * losses @ weights, losses  # the right values, and a gradient that is too large

    monkeypatch.setattr(CutCrossEntropy, "__init__", lambda self: None)
    monkeypatch.setattr(CutCrossEntropy, "__call__", wrong)
    assert not kernels_for().cut_loss
    assert re.search("differs .* 10.0%.* uses hardware.loss=chunked", warnings[0])
    with pytest.raises(UserError, match=r"hardware.loss=cut does not work here"):
        kernels_for("hardware.loss=cut")


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_an_adapter_that_cannot_run_is_dropped_or_refused(warnings):
    assert not kernels_for(
        "objective=block", "hardware.loss=chunked"
    ).flex  # it has no backward pass on a CPU
    assert "uses hardware.attention=sdpa" in warnings[0]
    with pytest.raises(UserError, match=r"hardware.attention=flex does not work here"):
        kernels_for("hardware.attention=flex", as_if="cpu")


def test_a_long_run_without_a_compiler_goes_on_uncompiled(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", str(tmp_path / "no-compiler"))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "cache"))
    done = run_command("trainer.steps=1e8", "trainer.max_hours=1e-9", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "uses hardware.compile=false" in done.stderr
    assert "Saved step 1" in done.stdout


@pytest.mark.parametrize(("gib", "recompute"), [(2.0, "none"), (1.0, "none"), (0.5, "full")])
def test_auto_picks_a_pass_that_fits(gib, recompute):
    size = "model.dim=256 model.heads=4 model.layers=8 model.ff_dim=704 trainer.seq_len=2048 trainer.batch_size=8"
    setup = setup_of(*size.split())
    stream = setup.make_stream()
    how = execution.fit(
        setup.hardware, setup.blueprint, setup.workload(stream), "cuda", torch.bfloat16, gib * 2**30
    )
    assert how.recompute == recompute
    assert 0.2 * gib < dry.peak(setup, stream, how).bytes / 2**30 < gib


@pytest.mark.parametrize("layout", ["hardware.micro_batch_size=2", "hardware.processes=2"])
def test_a_dry_runs_peak_is_a_real_runs(layout):
    keys = [
        "model.dim=64",
        "model.layers=2",
        "model.ff_dim=128",
        "trainer.batch_size=4",
        "trainer.seq_len=64",
        layout,
    ]
    setup = measure.setup_of(keys)
    how = rank.choose_execution(setup, setup.make_stream(), CPU)
    real = measure.on_ranks(measure.memory, keys)["peak"]
    assert dry.peak(setup, setup.make_stream(), how).bytes == pytest.approx(real, rel=0.15)


def test_sixty_four_gpus_are_planned_with_no_gpu_and_no_download(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    keys = "recipe=slm388 hardware=a100x64 hardware.precision=auto trainer.steps=85000 trainer.batch_size=512"
    done = run_command(
        *keys.split(), "trainer.seq_len=2048", "data.tokenizer=null", "dry_run=true", cwd=tmp_path
    )
    assert done.returncode == 0, done.stderr
    for expected in (
        "64 × A100",
        "shard 64",
        "89,128,960,000 tokens",
        "256 rows of 4,096",
        "holds 80.0 GiB",
        "40% MFU",
    ):
        assert expected in done.stdout
    assert not list(tmp_path.iterdir())
