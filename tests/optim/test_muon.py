import math

import pytest
import torch

from mdlm import optim
from mdlm.errors import UserError
from mdlm.models import Role
from tests.toys import toy_model

POLAR_EXPRESS = [
    (8.156554524902461, -22.48329292557795, 15.878769915207462),
    (4.042929935166739, -2.808917465908714, 0.5000178451051316),
    (3.8916678022926607, -2.772484153217685, 0.5060648178503393),
    (3.285753657755655, -2.3681294933425376, 0.46449024233003106),
    (2.3465413258596377, -1.7097828382687081, 0.42323551169305323),
]


def muon(weights, parts=None, dtype=torch.float32, kind=optim.MuonAdamW, **settings):
    parts = parts or [weight.shape[:1] for weight in weights]
    group = {"params": weights, "role": Role.HIDDEN, "parts": parts, "matrices": optim.WholeMatrices(dtype)}
    return kind([group], **{"lr": 0.02, "weight_decay": 0.1} | settings)


def random(shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def three_steps(make_optimizer, shapes):
    """How far each weight moves."""
    weights = [random(shape, 0).requires_grad_() for shape in shapes]
    optimizer = make_optimizer(weights)
    for step in (1, 2, 3):
        for index, weight in enumerate(weights):
            weight.grad = random(weight.shape, 10 * index + step)
        optimizer.step()
    return [weight.detach() - random(weight.shape, 0) for weight in weights]


def formula(
    shape,
    index,
    momentum=0.95,
    nesterov=True,
    ns_steps=5,
    coefficients=None,
    scaling="match_adamw",
    cautious=False,
    kind=None,
):
    """In float64, and on the singular values instead of by matrix products."""
    weight, buffer, (rows, columns) = random(shape, 0).double(), 0, shape
    scale = {
        "match_adamw": 0.2 * math.sqrt(max(shape)),
        "original": math.sqrt(max(1, rows / columns)),
        "spectral": math.sqrt(rows / columns),
    }[scaling]
    margin, mean_square = 1, 0
    if coefficients == "polar_express":
        margin, coefficients = 1.02, POLAR_EXPRESS
    for step in (1, 2, 3):
        gradient = random(shape, 10 * index + step).double()
        buffer = momentum * buffer + (1 - momentum) * gradient
        update = momentum * buffer + (1 - momentum) * gradient if nesterov else buffer
        u, s, vt = torch.linalg.svd(update / (margin * update.norm()), full_matrices=False)
        for a, b, c in coefficients or [(3.4445, -4.7750, 2.0315)] * ns_steps:
            s = a * s + b * s**3 + c * s**5
        x = (u * s) @ vt
        if kind is optim.NorMuonAdamW:
            mean_square = 0.9 * mean_square + 0.1 * x.square().mean(int(rows >= columns), keepdim=True)
            evened = x / mean_square.sqrt()
            x = evened * x.norm() / evened.norm()
        weight = weight - 0.02 * (0.1 * weight * (x * weight >= 0 if cautious else 1) + scale * x)
    return weight - random(shape, 0)


SHAPES = [(24, 64), (64, 24), (24, 64), (32, 32)]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"nesterov": False, "momentum": 0.8},
        {"ns_steps": 3, "scaling": "original"},
        {"coefficients": POLAR_EXPRESS, "scaling": "spectral"},
        {"coefficients": "polar_express"},
        {"cautious": True},
        {"kind": optim.NorMuonAdamW},
    ],
)
def test_muon_is_the_formula(settings):
    for index, moved in enumerate(three_steps(lambda weights: muon(weights, **settings), SHAPES)):
        expected = formula(SHAPES[index], index, **settings)
        assert (moved - expected).norm() / expected.norm() < 5e-5


@pytest.mark.parametrize(("ours", "theirs"), [("original", "original"), ("match_adamw", "match_rms_adamw")])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_muon_is_torchs_to_bf16_precision(ours, theirs, dtype):
    found = three_steps(lambda weights: muon(weights, dtype=dtype, scaling=ours), SHAPES)
    expected = three_steps(lambda weights: torch.optim.Muon(weights, 0.02, 0.1, adjust_lr_fn=theirs), SHAPES)
    for moved, reference in zip(found, expected, strict=True):
        assert (moved - reference).norm() / reference.norm() < 0.03


@pytest.mark.parametrize(("name", "parts"), [("attention.qkv", (32, 8, 8)), ("mlp.gate_up", (24, 24))])
@pytest.mark.parametrize("kind", [optim.MuonAdamW, optim.NorMuonAdamW])
def test_fused_weights_get_the_update_of_separate_ones(name, parts, kind):
    model = toy_model(dim=32, heads=8, kv_heads=2)
    fused = model.get_parameter(f"layers.0.{name}.weight")
    fused.grad = random(fused.shape, 1) * torch.linspace(1, 10, len(fused))[:, None]
    separate = [part.clone().requires_grad_() for part in fused.detach().split(parts)]
    for weight, gradient in zip(separate, fused.grad.split(parts), strict=True):
        weight.grad = gradient
    kind(optim.parameter_groups(model, optim.WholeMatrices()), lr=0.02, weight_decay=0.1).step()
    muon(separate, kind=kind).step()
    torch.testing.assert_close(fused, torch.cat(separate))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_momentum_is_not_normalised_in_place(dtype):
    weight = torch.zeros(8, 5, dtype=dtype, requires_grad=True)
    weight.grad = torch.ones_like(weight)
    optimizer = muon([weight], dtype=dtype, momentum=0.9, nesterov=False)
    optimizer.step()
    torch.testing.assert_close(optimizer.state[weight]["momentum"], torch.full_like(weight, 0.1))


def test_adamw_is_torchs():
    def ours(weights):
        return optim.AdamW(
            [{"params": weights, "matrices": optim.WholeMatrices()}], 0.02, 0.1, (0.8, 0.9), 1e-3
        )

    theirs = three_steps(lambda weights: torch.optim.AdamW(weights, 0.02, (0.8, 0.9), 1e-3, 0.1), SHAPES)
    torch.testing.assert_close(three_steps(ours, SHAPES), theirs)


def test_adamw_gives_all_but_the_hidden_matrices_a_learning_rate_of_their_own():
    model = toy_model(tied_head=False)
    optimizer = optim.AdamW(optim.parameter_groups(model, optim.WholeMatrices()), lr=0.01, adamw_lr_scale=8)
    before = {name: weight.detach().clone() for name, weight in model.named_parameters()}
    for weight in model.parameters():
        weight.grad = torch.ones_like(weight)
    optimizer.step()
    for name, weight in model.named_parameters():  # Adam's first step has the size of its learning rate
        hidden = name.startswith("layers.") and "norm" not in name
        torch.testing.assert_close(before[name] - weight, torch.full_like(weight, 0.01 if hidden else 0.08))


def test_roles_decide_which_optimiser_takes_a_parameter():
    model = toy_model(tied_head=False)
    optimizer = optim.MuonAdamW(
        optim.parameter_groups(model, optim.WholeMatrices()), lr=0.1, weight_decay=0.1
    )
    for weight in model.parameters():
        weight.grad = torch.ones_like(weight)
    optimizer.step()
    decay = {name: group["weight_decay"] for group in optimizer.param_groups for name in group["param_names"]}
    for name, weight in model.named_parameters():
        hidden = name.startswith("layers.") and "norm" not in name
        assert ("momentum" if hidden else "exp_avg") in optimizer.state[weight]
        assert decay[name] == (0 if "norm" in name else 0.1)


def test_coefficients_must_fit_the_steps():
    with pytest.raises(UserError, match=r"5 triples for optimizer.ns_steps=4"):
        muon([torch.zeros(2, 2)], coefficients=POLAR_EXPRESS, ns_steps=4)


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        (optim.Constant(2), [0.5, 1, 1, 1, 1, 1]),
        (optim.Linear(2, floor=0.2), [0.5, 1, 1, 0.8, 0.6, 0.4]),
        (optim.Cosine(2, floor=0.2), [0.5, 1, 1, 0.6 + 0.4 * 0.5**0.5, 0.6, 0.6 - 0.4 * 0.5**0.5]),
        (optim.WSD(2, floor=0.2, decay_fraction=0.5), [0.5, 1, 1, 1, 1, 0.6]),
        (optim.WSD(0, floor=0.2, decay_fraction=0), [1] * 6),
    ],
)
def test_learning_rate_schedules(schedule, expected):
    assert [schedule(step, 6) for step in range(1, 7)] == pytest.approx(expected)


def test_large_matrices_go_by_panels_and_are_still_the_formula():
    shapes = [(300, 300), (620, 260)]
    for index, moved in enumerate(three_steps(muon, shapes)):
        expected = formula(shapes[index], index)
        assert (moved - expected).norm() / expected.norm() < 5e-5
