"""float8 under emulation, against its formula."""

import pytest
import torch

from mdlm.errors import UserError
from mdlm.parallel.float8 import Float8
from mdlm.training import dry_run
from tests.toys import assert_close, spec_of, toy_model

pytest.importorskip("torchao")
pytestmark = pytest.mark.slow

EMULATED = ["hardware.precision=float8", "hardware.float8.emulate=true"]


def rounded(tensor, dtype):
    """Scaled so that its largest entry is the format's largest, rounded, and scaled back."""
    scale = torch.finfo(dtype).max / tensor.abs().max()
    return (tensor * scale).to(dtype).float() / scale


def test_a_product_and_its_gradients_are_those_of_the_rounded_tensors():
    model = toy_model(tied_head=False)
    Float8(skip=["layers.1.*", "*.down"], emulate=True).convert(model, torch.float32)
    converted = {name for name, module in model.named_modules() if "Float8" in type(module).__name__}
    assert converted == {"layers.0.attention.qkv", "layers.0.attention.out", "layers.0.mlp.gate_up"}

    qkv, generator = model.layers[0].attention.qkv, torch.Generator().manual_seed(0)
    x, upstream = torch.randn(9, 16, generator=generator), torch.randn(9, 48, generator=generator)
    y = qkv(x.requires_grad_())
    y.backward(upstream)
    x8, w8 = (rounded(tensor.detach(), torch.float8_e4m3fn) for tensor in (x, qkv.weight))
    upstream8 = rounded(upstream, torch.float8_e5m2)
    assert_close(y, x8 @ w8.T, 1e-5, "product")
    assert_close(x.grad, upstream8 @ w8, 1e-5, "input's gradient")
    assert_close(qkv.weight.grad, upstream8.T @ x8, 1e-5, "weight's gradient")
    assert (y - x @ qkv.weight.T).norm() > 0.01 * y.norm()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["hardware.precision=float8", "model.ff_dim=32"], "compute capability 8.9 .* this run has cpu"),
        (["hardware.precision=float8"], "multiples of 16, and layers.0.mlp.gate_up is 44 × 16"),
        (
            [*EMULATED, "hardware.float8.skip=[mlp]"],
            "matches no layer. Their names are like layers.0.attention",
        ),
        ([*EMULATED, "hardware.float8.skip=['*']"], "leaves nothing in float8"),
    ],
)
def test_what_cannot_run_in_float8_is_refused(keys, message):
    with pytest.raises(UserError, match=message):
        spec_of(*keys)


@pytest.mark.parametrize("hardware", ["a100", "cpu"])
def test_a_dry_run_refuses_a_device_without_it(hardware):
    with pytest.raises(UserError, match=f"(?i)this run has {hardware}"):
        dry_run.show_plan(
            spec_of("hardware.precision=float8", "model.ff_dim=32", f"hardware={hardware}", "dry_run=true")
        )
