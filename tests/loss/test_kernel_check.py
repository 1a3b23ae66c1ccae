"""The comparison that Cut Cross-Entropy must pass before a run uses it."""

import pytest
import torch
from torch.nn import functional as F

from mdlm.parallel import kernels
from mdlm.parallel.world import World


@pytest.mark.parametrize(("offset", "kept"), [(0, True), (-7, False), (float("nan"), False)])
def test_a_kernel_whose_losses_are_off_is_dropped_though_its_gradients_are_right(monkeypatch, offset, kept):
    def kernel(hidden, matrix, targets, **options):
        return F.cross_entropy(hidden @ matrix.T, targets, reduction="none") + offset

    monkeypatch.setattr(pytest.importorskip("cut_cross_entropy"), "linear_cross_entropy", kernel)
    world = World(torch.device("cpu"))

    def error():
        return kernels.cut_loss_error(world.device, torch.float32, classes=50)

    assert kernels.passes("hardware.loss=cut", False, error, world, "hardware.loss=chunked") == kept
