"""Choosing kernels and micro-batches, and planning without hardware."""

import dataclasses
import logging
import os
import re
import sys
from unittest import mock

import numpy as np
import pytest
import torch
from torch.nn.attention.flex_attention import create_mask

from benchmarks.scaling import measure
from mdlm.diffusion import Blocks
from mdlm.errors import UserError
from mdlm.loss import CutCrossEntropy, cut
from mdlm.models.attention import block_mask
from mdlm.parallel import kernels
from mdlm.parallel.hardware import PlannedDevice
from mdlm.parallel.mesh import ParallelDims
from mdlm.parallel.plan import make_plan, with_working_kernels
from mdlm.training import dry_run
from mdlm.training.build import choose_plan
from mdlm.training.spec import workload
from tests.parallel import forks
from tests.toys import CPU, command_line, full_size_spec, rows_of, spec_of, train

pytestmark = pytest.mark.slow


def plan_of(spec, gib=80, device="cuda"):
    planned = PlannedDevice(torch.device(device), torch.bfloat16, gib * 2**30)
    return make_plan(spec.hardware, spec.meta_model, workload(spec), planned)


@pytest.fixture
def warnings(monkeypatch):
    found = []
    monkeypatch.setattr(logging.getLogger(kernels.__name__), "warning", found.append)
    return found


def kernels_for(*overrides, as_if="cuda"):
    """Choose the kernels that such a device would get, then try them here."""
    spec = spec_of(*overrides)
    return with_working_kernels(plan_of(spec, device=as_if), spec.hardware, CPU, spec.meta_model)


def test_a_kernel_that_agrees_is_kept_if_it_is_exact(monkeypatch, warnings):
    pytest.importorskip("cut_cross_entropy")
    monkeypatch.setattr(cut, "has_exact_kernel", lambda: False)
    assert not kernels_for().cut_loss
    monkeypatch.setattr(cut, "has_exact_kernel", lambda: True)
    assert kernels_for().cut_loss
    assert not kernels_for("hardware.deterministic=true").cut_loss
    assert not warnings


def test_a_kernel_that_disagrees_is_dropped_or_refused(monkeypatch, warnings):
    def wrong(self, hidden, matrix, targets, weights):
        losses = torch.nn.functional.cross_entropy(hidden.float() @ matrix.T, targets, reduction="none")
        return 1.1 * losses @ weights, losses  # the right values, and a gradient that is too large

    monkeypatch.setattr(CutCrossEntropy, "__init__", lambda self, device_type: None)
    monkeypatch.setattr(cut, "has_exact_kernel", lambda: True)
    monkeypatch.setattr(CutCrossEntropy, "__call__", wrong)
    assert not kernels_for().cut_loss
    assert re.search("differs .* 10.0%.* uses hardware.loss=chunked", warnings[0])
    with pytest.raises(UserError, match=r"hardware.loss=cut does not work here"):
        kernels_for("hardware.loss=cut")


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_a_kernel_that_cannot_run_is_dropped_or_refused(warnings):
    assert not kernels_for("objective=block", "hardware.loss=chunked").flex  # no backward pass on a CPU
    assert "uses hardware.attention=sdpa" in warnings[0]
    with pytest.raises(UserError, match=r"hardware.attention=flex does not work here"):
        kernels_for("hardware.attention=flex", as_if="cpu")


@pytest.mark.parametrize(
    ("keys", "flex", "graphed"),
    [
        ("", False, True),
        ("objective=block", True, False),
        ("objective=block hardware.cuda_graphs=true", False, True),
    ],
)
def test_flex_attention_and_cuda_graphs_are_never_paired(keys, flex, graphed):
    spec = spec_of("hardware=a100", "hardware.compile=true", "dry_run=true", *keys.split())
    plan = plan_of(spec)
    assert (plan.flex, plan.graphed) == (flex, graphed)


def test_flex_attention_with_cuda_graphs_is_refused():
    with pytest.raises(UserError, match="record its graphs again"):
        spec_of("hardware=a100", "hardware.attention=flex", "hardware.cuda_graphs=true", "dry_run=true")


def test_a_larger_gpu_takes_larger_chunks_of_logits():
    spec = spec_of()
    small, large = plan_of(spec, gib=20), plan_of(spec, gib=80)
    assert large.chunk_logits == pytest.approx(4 * small.chunk_logits)
    assert large.chunk_logits // 49_152 > 4096  # positions


def train_without_a_compiler(folder):
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder / "cache")
    torch._inductor.config.cpp.cxx = (str(folder / "no-compiler"),)
    with mock.patch.object(kernels.log, "warning") as warning:
        return train(folder / "run", "trainer.steps=1e8", "trainer.max_hours=1e-9"), warning.call_args.args[0]


def test_a_long_run_without_a_compiler_goes_on_uncompiled(tmp_path):
    outcome, warning = forks.call(train_without_a_compiler, tmp_path)
    assert not outcome["finished"]
    assert "uses hardware.compile=false" in warning
    assert (tmp_path / "run/checkpoints/step_00000001").is_dir()


def test_a_dense_mask_counts_towards_whether_a_sequence_fits():
    keys = "objective=block trainer.seq_len=65536 trainer.batch_size=1 hardware=a100 dry_run=true"
    assert plan_of(spec_of(*keys.split()), gib=60).fits
    assert not plan_of(spec_of(*keys.split(), "hardware.attention=sdpa"), gib=60).fits


@pytest.mark.parametrize(("gib", "recompute"), [(2.0, "none"), (1.0, "none"), (0.5, "full")])
def test_auto_picks_a_micro_batch_that_fits(gib, recompute):
    size = "model.dim=256 model.heads=4 model.layers=8 model.ff_dim=704 trainer.seq_len=2048 trainer.batch_size=8"
    spec = spec_of(*size.split())
    plan = plan_of(spec, gib).eager()
    assert plan.recompute == recompute
    assert 0.2 * gib < dry_run.peak_memory(spec, plan).bytes / 2**30 < gib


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
    spec = measure.spec_of(keys)
    plan = choose_plan(spec, CPU)
    real = forks.call(measure.on_ranks, measure.memory, keys)["peak"]
    assert dry_run.peak_memory(spec, plan).bytes == pytest.approx(real, rel=0.15)


def test_sixty_four_gpus_are_planned_with_no_gpu_and_no_download(tmp_path):
    keys = "recipe=slm388 hardware=a100x64 hardware.precision=auto trainer.steps=85000 trainer.batch_size=512"
    line = command_line(*keys.split(), "trainer.seq_len=2048", "data.tokenizer=null", "dry_run=true")
    output = forks.finish(forks.Command(line, tmp_path))
    for expected in (
        "64 × A100",
        "shard 64",
        "89,128,960,000 tokens",
        "256 sequences of 4,096",
        "holds 80.0 GiB",
        "40% MFU",
        "fineweb-edu 3.99",  # epochs: 46.5% of all but the 3.3B tokens of chat, over the stand-in's 10B
    ):
        assert expected in output
    assert not list(tmp_path.iterdir())


def test_the_36b_recipe_is_split_until_a_sequence_fits():
    spec = full_size_spec("recipe=sft_36b", "hardware=a100x64", "dry_run=true")
    assert sum(parameter.numel() for parameter in spec.meta_model.parameters()) == pytest.approx(
        36.15e9, rel=1e-3
    )
    assert spec.dims == ParallelDims(shard=4, context=16)
    roomier = full_size_spec(
        "recipe=sft_36b", "hardware=a100x64", "hardware.accelerator=H200", "dry_run=true"
    )
    assert 1 < roomier.dims.context < 16


@pytest.mark.parametrize("mesh", ["context=4", "pipeline=2 tensor=2"])
def test_long_packed_sequences_are_planned_without_a_square_of_their_length(mesh):
    keys = (
        "data.path=null data.pack_conversations=true trainer.seq_len=131072 trainer.batch_size=4 dry_run=true"
    )
    keys += " hardware=a100x4 hardware.precision=bf16 model.shift=true model.kv_heads=2 model.heads=4"
    spec = spec_of(*keys.split(), *(f"hardware.mesh.{axis}" for axis in mesh.split()))
    plan = plan_of(spec, gib=64).eager()
    assert dry_run.peak_memory(spec, plan).largest <= 257 * 131_072
    dense = dataclasses.replace(plan, flex=False)
    assert dry_run.peak_memory(spec, dense).largest >= 131_072**2 // 4  # a dense mask would be seen


def test_a_span_of_queries_sees_the_same_under_flex_attention():
    rows = rows_of(np.zeros((2, 12), int), segments=np.repeat([[0, 1, 2], [0, 0, 1]], 4, axis=1))
    visibility = Blocks(3).batch(rows, rows.loss_mask, np.ones((2, 12)), 5).visibility
    mask = block_mask(visibility, slice(6, 12))
    assert torch.equal(
        create_mask(mask.mask_mod, 2, 1, *mask.seq_lengths, "cpu"), visibility.dense()[:, :, 6:12]
    )


def test_torchcomms_is_asked_for_by_name_and_its_placeholder_is_not_taken_for_it(tmp_path, monkeypatch):
    (tmp_path / "torchcomms").mkdir()
    (tmp_path / "torchcomms" / "__init__.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(UserError, match=r"torchcomms, which cannot be imported .*device_mesh"):
        spec_of("hardware.processes=2", "hardware.mesh._target_=mdlm.parallel.mesh.TorchCommsMesh")
    del sys.modules["torchcomms"]
