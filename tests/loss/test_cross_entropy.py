import pytest
import torch
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from mdlm import diffusion as d
from mdlm.loss import ChunkedCrossEntropy, CutCrossEntropy
from tests.toys import rows_of, scorer_of, toy_model


def problem(tokens, classes=301, dim=32):
    generator = torch.Generator().manual_seed(0)
    hidden, matrix = (
        torch.randn(tokens, dim, generator=generator),
        torch.randn(classes, dim, generator=generator),
    )
    weights = 1000 ** torch.rand(tokens, generator=generator)
    weights[-3:] = 0  # as bucket padding has
    return hidden, 0.1 * matrix, torch.randint(classes, (tokens,), generator=generator), weights


def plain(hidden, matrix, targets, weights):
    losses = F.cross_entropy(hidden @ matrix.T, targets, reduction="none")
    return (losses * weights).sum(), losses


def results(loss, hidden, matrix, targets, weights):
    inputs = [hidden.clone().requires_grad_(), matrix.clone().requires_grad_()]
    total, losses = loss(*inputs, targets, weights)
    return [total, losses, *torch.autograd.grad(0.37 * total, inputs)]


def cut():
    pytest.importorskip("cut_cross_entropy")
    return CutCrossEntropy("cpu")


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-6), (torch.bfloat16, 6e-3)])
@pytest.mark.parametrize(
    "make",
    [
        ChunkedCrossEntropy,
        lambda: ChunkedCrossEntropy(chunk_logits=20_000),
        pytest.param(cut, marks=pytest.mark.slow),
    ],
)
def test_value_and_both_gradients_match_torch(make, dtype, tolerance):
    hidden, matrix, targets, weights = problem(8192)
    ours = results(make(), hidden.to(dtype), matrix, targets, weights)
    exact = results(plain, hidden.double(), matrix.double(), targets, weights.double())
    for found, expected in zip(ours, exact, strict=True):
        assert (found - expected).norm() / expected.norm() < tolerance


def test_the_path_without_gradients_agrees():
    inputs = problem(100)
    with torch.no_grad():
        torch.testing.assert_close(ChunkedCrossEntropy(chunk_logits=5000)(*inputs), plain(*inputs))


@pytest.mark.parametrize("gradients", [True, False])
def test_every_product_in_bf16_is_aligned_and_the_padding_takes_no_probability(gradients):
    widths = set()

    class Products(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function.overloadpacket is torch.ops.aten.mm:
                widths.update(max(matrix.stride()) for matrix in args)
            return function(*args, **(kwargs or {}))

    hidden, matrix, targets, weights = problem(100, classes=5)
    with Products(), torch.set_grad_enabled(gradients):
        _, losses = ChunkedCrossEntropy()(hidden.bfloat16(), 0 * matrix, targets, weights)
    assert widths
    assert all(width % 8 == 0 for width in widths)
    torch.testing.assert_close(losses, torch.full((100,), 5.0).log())


def test_no_tensor_holds_all_the_logits():
    sizes = []

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    inputs = problem(1000, classes=1000, dim=8)
    with Sizes():
        results(ChunkedCrossEntropy(chunk_logits=50_000), *inputs)
    assert max(sizes) == 50_000


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("mask_id", [6, 5, 2])
def test_the_mask_is_never_an_output(mask_id, tied):
    model = toy_model(size=6, mask_id=mask_id, tied_head=tied)
    tokens = [token for token in range(6) if token != mask_id] * 2
    objective = d.MaskedDiffusion(d.Clipped(0.5, 0.9), d.Stratified(), d.Elbo())
    batch = objective.noise(rows_of(tokens), d.Draw(0, 1, range(1), 1), mask_id)
    logits = model.logits(model(batch.tokens))[0]
    assert (logits.softmax(-1) > 0).sum(-1).unique().tolist() == [len(set(tokens))]
    real = batch.weights > 0
    expected = (
        F.cross_entropy(logits[batch.scored[real]], batch.targets[real], reduction="none")
        @ batch.weights[real]
    )
    torch.testing.assert_close(scorer_of(model)(batch)[0], expected)
