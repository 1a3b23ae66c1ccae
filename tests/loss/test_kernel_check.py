"""The comparison that Cut Cross-Entropy must pass before a run uses it."""

import sys

import pytest
import torch
from torch.nn import functional as F

from mdlm.errors import UserError
from mdlm.loss.cut import CutCrossEntropy, has_exact_kernel
from mdlm.parallel import kernels
from mdlm.parallel.world import DistContext

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("offset", "kept"), [(0, True), (-7, False), (float("nan"), False)])
def test_a_kernel_whose_losses_are_off_is_dropped_though_its_gradients_are_right(monkeypatch, offset, kept):
    def kernel(hidden, matrix, targets, **options):
        return F.cross_entropy(hidden @ matrix.T, targets, reduction="none") + offset

    monkeypatch.setattr(pytest.importorskip("cut_cross_entropy"), "linear_cross_entropy", kernel)
    world = DistContext(torch.device("cpu"))

    def error():
        return kernels.cut_loss_error(world.device, torch.float32, classes=50)

    assert kernels.passes("hardware.loss=cut", False, error, world, "hardware.loss=chunked") == kept


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Puts a package with the given source in the place of cut-cross-entropy, whose later versions PyPI lacks."""

    def write(source):
        (tmp_path / "cut_cross_entropy").mkdir()
        (tmp_path / "cut_cross_entropy/__init__.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.setitem(sys.modules, "cut_cross_entropy", None)
        del sys.modules["cut_cross_entropy"]

    return write


def test_the_release_with_bf16_sums_is_never_run_on_a_gpu():
    if pytest.importorskip("cut_cross_entropy").__version__ != "25.1.1":
        pytest.skip("another release is installed")
    with pytest.raises(UserError, match="inexact; run: pip install"):
        CutCrossEntropy("cuda")


def test_a_version_without_the_barrier_is_not_exact(install):
    install("def linear_cross_entropy(e, c, targets, accum_e_fp32=False): ...")
    assert not has_exact_kernel()


def test_an_exact_version_is_asked_for_float32_sums_and_no_filter(install):
    install(
        "import torch  # tl.debug_barrier()\n"
        "def linear_cross_entropy(e, c, targets, reduction, impl, filter_eps, accum_e_fp32, accum_c_fp32):\n"
        "    assert (impl, filter_eps, accum_e_fp32, accum_c_fp32) == ('cce', None, True, True)\n"
        "    return torch.nn.functional.cross_entropy(e @ c.T, targets, reduction=reduction)\n"
    )
    _, losses = CutCrossEntropy("cuda")(torch.ones(3, 4), torch.ones(5, 4), torch.arange(3), torch.ones(3))
    torch.testing.assert_close(losses, torch.full((3,), 5.0).log())
