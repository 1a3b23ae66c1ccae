"""Checks each fast kernel against its reference implementation, by running both on a small input.

Under `auto` a kernel that fails or disagrees is dropped with a warning. Asked for by name, it is an error.
"""

import copy
import logging
import warnings
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn.attention import sdpa_kernel

from mdlm.batch import Visibility
from mdlm.errors import UserError
from mdlm.loss import ChunkedCrossEntropy, CutCrossEntropy
from mdlm.models.attention import attend, block_mask, dense_mask
from mdlm.parallel import layers
from mdlm.parallel.world import DistContext

log = logging.getLogger(__name__)

# Relative error of a whole tensor. bf16 keeps 8 bits, so honest kernels differ by a few in a thousand.
TOLERANCE = 0.02


def passes(
    setting: str, required: bool, error: Callable[[], float], world: DistContext, instead: str
) -> bool:
    """Return whether `error()`, the kernel's distance from its reference, is small on every rank."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "TensorFloat32")  # advice about the trial, and not the run
            distance = error()
        problem = None if distance <= TOLERANCE else f"it differs from the reference by {distance:.1%}"
    except Exception as failure:  # a kernel can fail in any way: import, compile or launch
        problem = f"{type(failure).__name__}: {str(failure).strip().partition(chr(10))[0]}"
    problem = next(filter(None, world.gather(problem)), None)
    if problem and required:
        raise UserError(f"{setting} does not work here ({problem}). Mend that, or use {instead}.")
    if problem:
        log.warning(f"{setting} does not work here ({problem}), so this run uses {instead}.")
    return problem is None


def cut_loss_error(device: torch.device, dtype: torch.dtype, classes: int) -> float:
    """Compare losses and gradients at the model's vocabulary size, since rounding errors grow with it."""
    tokens = 4096
    hidden, matrix, weights = _normal(device, (tokens, 128), (classes, 128), (tokens,))
    targets = torch.arange(tokens, device=device) * 7 % classes
    results = []
    for loss in (CutCrossEntropy(device.type), ChunkedCrossEntropy()):
        inputs = [hidden.to(dtype).requires_grad_(), (matrix * 0.05).requires_grad_()]
        total, losses = loss(inputs[0], inputs[1], targets, weights.exp())
        results.append([losses, *torch.autograd.grad(total, inputs)])
    return _distance(*results)


def flex_error(device: torch.device, dtype: torch.dtype, head_dim: int = 64) -> float:
    """Compare on block diffusion's mask with grouped heads. Flex attention has a backward pass only on CUDA."""
    noisy = (torch.arange(160, device=device, dtype=torch.int32) // 16 * 2).expand(2, -1)
    until = torch.hstack([noisy, torch.full_like(noisy, 99)])
    visibility = Visibility(torch.hstack([noisy, noisy + 1]), until)
    shapes = [(2, heads, 320, head_dim) for heads in (4, 2, 2, 4)]
    *tensors, upstream = (tensor.to(dtype) for tensor in _normal(device, *shapes))
    results = []
    for mask in (block_mask(visibility), dense_mask(visibility)):
        q, k, v = (tensor.clone().requires_grad_() for tensor in tensors)
        output = attend(q, k, v, mask)
        results.append([output, *torch.autograd.grad(output, [q, k, v], upstream)])
    return _distance(*results)


def sdpa_error(device: torch.device, dtype: torch.dtype, sdpa: str, head_dim: int = 64) -> float:
    """Compare one of SDPA's kernels, with no other to fall back on, with the formula in float32."""
    layers.activate(sdpa)
    *tensors, upstream = _normal(device, *[(2, 4, 320, head_dim)] * 4)
    q, k, v = (tensor.requires_grad_() for tensor in tensors)
    with sdpa_kernel(layers.SDPA_KERNELS[sdpa]):
        fused = attend(q.to(dtype), k.to(dtype), v.to(dtype), None).float()
    plain = (q @ k.mT * head_dim**-0.5).softmax(-1) @ v
    return _distance(*([out, *torch.autograd.grad(out, [q, k, v], upstream)] for out in (fused, plain)))


def graphs_error(device: torch.device) -> float:
    """Compare gradients that accumulate over micro-batches, through the graphs' warm-up, recording and replay."""
    eager = nn.ModuleList(nn.Sequential(nn.Linear(64, 64), nn.SiLU()) for _ in range(2)).to(device)
    graphed = copy.deepcopy(eager)
    layers.prepare(graphed, compiled=True, graphed=True)
    layers.copy_gradients(graphed)
    results: tuple[list[Tensor], list[Tensor]] = ([], [])
    for (first, second), gradients in zip((graphed, eager), results, strict=True):
        for step in _normal(device, *[(2, 32, 64)] * 3):
            for inputs in step:
                torch.compiler.cudagraph_mark_step_begin()
                second(first(inputs.requires_grad_())).square().sum().backward()
            for layer in (first, second):
                gradients += [p.grad.clone() for p in layer.parameters() if p.grad is not None]
                layer.zero_grad()
    return _distance(*results)


def compile_error(device: torch.device) -> float:
    def gated(x: Tensor) -> Tensor:
        return x * x.sigmoid()

    (x,) = _normal(device, (64,))
    return _distance([torch.compile(gated)(x)], [gated(x)])


def _normal(device: torch.device, *shapes: tuple[int, ...]) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(device) for shape in shapes]


def _distance(results: Sequence[Tensor], references: Sequence[Tensor]) -> float:
    pairs = zip(results, references, strict=True)
    return torch.stack([(a.float() - b.float()).norm() / b.float().norm() for a, b in pairs]).max().item()
