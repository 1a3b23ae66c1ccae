"""Settles every `auto` of the `hardware` group for one model and one run.

Choices depend on totals (the run's whole length, the device's whole memory), never on a measurement or on
what is free, so a resumed run makes the same ones and continues bit for bit.
"""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from mdlm.loss import (
    ChunkedCrossEntropy,
    ChunkedLoss,
    CrossEntropy,
    CutCrossEntropy,
    Loss,
    LossKernel,
    Scorer,
    cut,
)
from mdlm.models import Denoiser
from mdlm.models.attention import block_mask, dense_mask
from mdlm.parallel import devices, kernels
from mdlm.parallel.dims import ParallelDims
from mdlm.parallel.float8 import Float8
from mdlm.parallel.hardware import Auto, Hardware
from mdlm.parallel.memory import BYTES_A_LOGIT, MemoryEstimate
from mdlm.parallel.world import DistContext

_USABLE_MEMORY = 0.85  # the rest is for fragmentation, kernels' workspaces and communication
# Past this many tokens a larger pass is no faster; on a CPU it falls out of the caches.
_ENOUGH_TOKENS = {"cpu": 2**11, "mps": 2**14, "cuda": 2**17}
# Compiling repays its time from about a minute of eager work, which is this much arithmetic on a device.
_COMPILE_FROM_FLOPS = {"cpu": 1e13, "mps": math.inf, "cuda": 5e15}
# Without AMX, SDPA's fused CPU kernel is 2 to 4 times slower in bf16 than its plain products. Those keep
# length × length scores, so they are used only up to this length.
_UNFUSED_ATTENTION_UP_TO = 512
# A GPU does this much, a layer's forward and backward pass, in about the time that Python takes to launch it.
_GRAPHS_UP_TO_FLOPS = 2e11
_LEAST_CHUNK_LOGITS = 2**24
_CHUNK_MAY_TAKE = 1 / 16  # of a GPU's memory
_DEFERRING_MAY_TAKE = 0.25  # of the memory that is left for activations
# A pipeline stands idle while it fills and drains, so it wants many passes for each stage. But its schedule keeps
# buffers for all passes, so a longer step runs in several rounds.
_PASSES_A_STAGE, _MOST_PASSES_A_STAGE = 4, 8


@dataclass(frozen=True)
class Workload:
    """What a run asks of one rank."""

    seq_len: int  # that `hardware.micro_batch_size` counts rows of
    longest: int
    expansion: float  # tokens through the network for each token of data
    uses_masks: bool
    flops: float
    step_tokens: float = math.inf  # of data, in the largest step
    dims: ParallelDims = field(default_factory=ParallelDims)
    needs_logits: bool = False  # the loss is not the plain cross-entropy


@dataclass(frozen=True)
class ExecutionPlan:
    dtype: torch.dtype
    recompute: str | int
    micro_batch_tokens: int  # tokens of data in one forward pass, at most; never less than a row
    unfused_attention: bool = False
    compiled: bool = False
    cut_loss: bool = False
    flex: bool = False
    sdpa: str = "auto"
    graphed: bool = False
    defer_reduction: bool = False  # keep weights gathered and gradients unreduced until a step's last pass
    float8: Float8 | None = None
    async_tensor: bool = False
    stages: int = 1
    chunk_logits: int = _LEAST_CHUNK_LOGITS

    def scorer(self, model: Denoiser, device_type: str, loss: Loss | None = None) -> Scorer:
        cross_entropy: LossKernel = ChunkedCrossEntropy(self.chunk_logits, self.compiled)
        if self.cut_loss:
            cross_entropy = CutCrossEntropy(device_type)
        training_loss = (
            None if loss is None or CrossEntropy.is_plain(loss) else ChunkedLoss(loss, self.chunk_logits)
        )
        return Scorer(
            model, cross_entropy, self.dtype, block_mask if self.flex else dense_mask, training_loss
        )

    def micro_batches(self, batch_size: int, seq_len: int, dims: ParallelDims) -> int:
        """Return the number of micro-batches in which each rank runs its part of a global batch."""
        sequences = math.ceil(batch_size / dims.readers)
        micro_batch_size = max(1, self.micro_batch_tokens // seq_len)
        count = max(self.stages, math.ceil(sequences / micro_batch_size))
        return count + -count % pipeline_rounds(count, self.stages)


def plan_for_device(hardware: Hardware, model: Denoiser, work: Workload, world: DistContext) -> ExecutionPlan:
    """Return the plan for the devices that are really here. Every rank calls it, and gets the same one."""
    device = world.device
    memory = devices.total_memory(device) / (world.local_size if device.type == "cpu" else 1)
    memory = min(world.gather(memory))
    plan = fit_to_memory(hardware, model, work, device.type, hardware.dtype(device), memory)
    plan = with_hoped_kernels(plan, hardware, work, device.type)
    return with_working_kernels(plan, hardware, world, model)


def pipeline_rounds(passes: int, stages: int) -> int:
    return -(-passes // (_MOST_PASSES_A_STAGE * stages)) if stages > 1 else 1


def fit_to_memory(
    hardware: Hardware, model: Denoiser, work: Workload, device_type: str, dtype: torch.dtype, memory: float
) -> ExecutionPlan:
    """Choose the micro-batch and the activation checkpointing for a device with `memory` bytes."""
    chunk_logits = _chunk_logits(model, memory if device_type == "cuda" else 0)
    dims, size = work.dims, _footprint(model, work, dtype, chunk_logits)
    free = _USABLE_MEMORY * memory - size.fixed()
    defer = dims.ranks > 1 and _settled(
        hardware.defer_reduction, size.deferred() <= _DEFERRING_MAY_TAKE * free
    )
    free -= size.deferred() if defer else 0
    short = hardware.sdpa == "auto" and work.longest * work.expansion <= _UNFUSED_ATTENTION_UP_TO
    unfused = short and device_type == "cpu" and dtype == torch.bfloat16 and not devices.has_amx()
    flex = _wants_flex(hardware, work, device_type)
    mask_keys = work.longest * work.expansion if work.uses_masks and not flex else 0

    def tokens_that_fit(recompute: str | int) -> int:
        # Attention's scores take at most as much again as the rest of a layer.
        scores = 2 if unfused or hardware.sdpa == "math" else 1
        return int(free / (scores * size.per_token(recompute, mask_keys) * work.expansion))

    asked = None if hardware.micro_batch_size == "auto" else hardware.micro_batch_size * work.seq_len
    recompute = hardware.activation_checkpoint
    if recompute == "auto":
        recompute = "none" if tokens_that_fit("none") >= max(asked or 0, work.longest) else "full"
    enough = _ENOUGH_TOKENS[device_type] * dims.spans / work.expansion
    if dims.pipeline > 1:
        enough = min(enough, work.step_tokens / (_PASSES_A_STAGE * dims.pipeline))
    tokens = asked or max(1, min(tokens_that_fit(recompute), int(enough)))
    layer_flops = model.flops_per_token(work.longest) / len(model.layers)
    small = min(tokens, work.step_tokens) * work.expansion * layer_flops <= _GRAPHS_UP_TO_FLOPS
    graphed = hardware.allows_graphs and _settled(
        hardware.cuda_graphs, small and recompute == "none" and not flex
    )
    return ExecutionPlan(
        dtype,
        recompute,
        tokens,
        unfused,
        graphed=graphed,
        defer_reduction=defer,
        stages=dims.pipeline,
        chunk_logits=chunk_logits,
    )


def has_room(hardware: Hardware, model: Denoiser, work: Workload, dtype: torch.dtype, memory: float) -> bool:
    """Whether a pass of the longest row fits, with as much activation checkpointing as is allowed."""
    chunk_logits = _chunk_logits(model, memory if hardware.device_type == "cuda" else 0)
    size, rows = _footprint(model, work, dtype, chunk_logits), hardware.micro_batch_size
    recompute = "full" if hardware.activation_checkpoint == "auto" else hardware.activation_checkpoint
    tokens = work.expansion * max(work.longest, 0 if rows == "auto" else rows * work.seq_len)
    return size.fixed() + tokens * size.per_token(recompute) <= _USABLE_MEMORY * memory


def with_hoped_kernels(
    plan: ExecutionPlan, hardware: Hardware, work: Workload, device_type: str
) -> ExecutionPlan:
    """The fast kernels that were asked for or that suit the device, untried."""
    on_cuda = device_type == "cuda"
    # The cut kernel needs 16-bit inputs, and adds its gradients up in no fixed order.
    suits_cut = (
        on_cuda and plan.dtype == torch.bfloat16 and not hardware.deterministic and not work.needs_logits
    )
    repays = (
        work.flops >= _COMPILE_FROM_FLOPS[device_type]
        or hardware.cuda_graphs is True
        or hardware.async_tensor
    )
    compiled = _settled(hardware.compile, repays)
    return dataclasses.replace(
        plan,
        cut_loss=suits_cut and cut.has_exact_kernel() if hardware.loss == "auto" else hardware.loss == "cut",
        flex=_wants_flex(hardware, work, device_type),
        compiled=compiled,
        sdpa=hardware.sdpa,
        float8=hardware.float8 if hardware.precision == "float8" else None,
        async_tensor=hardware.async_tensor,
        graphed=plan.graphed and compiled,
    )


def with_working_kernels(
    plan: ExecutionPlan, hardware: Hardware, world: DistContext, model: Denoiser
) -> ExecutionPlan:
    """Try each hoped-for kernel, and keep those that work."""
    device, dtype = world.device, plan.dtype
    classes, head_dim = model.vocabulary.outputs, getattr(model, "head_dim", 64)

    def works(key: str, fast: str, portable: str, error: Callable[[], float]) -> bool:
        required = getattr(hardware, key) != "auto"
        return kernels.passes(f"hardware.{key}={fast}", required, error, world, f"hardware.{key}={portable}")

    if plan.sdpa != "auto":
        works("sdpa", plan.sdpa, "auto", lambda: kernels.sdpa_error(device, dtype, plan.sdpa, head_dim))
    compiled = plan.compiled and works("compile", "true", "false", lambda: kernels.compile_error(device))
    return dataclasses.replace(
        plan,
        graphed=plan.graphed and works("cuda_graphs", "true", "false", lambda: kernels.graphs_error(device)),
        cut_loss=plan.cut_loss
        and works("loss", "cut", "chunked", lambda: kernels.cut_loss_error(device, dtype, classes)),
        flex=plan.flex
        and works("attention", "flex", "sdpa", lambda: kernels.flex_error(device, dtype, head_dim)),
        compiled=compiled,
        async_tensor=plan.async_tensor and compiled,
    )


def _settled(asked: bool | Auto, under_auto: bool) -> bool:
    return under_auto if asked == "auto" else asked


def _wants_flex(hardware: Hardware, work: Workload, device_type: str) -> bool:
    if hardware.attention != "auto":
        return hardware.attention == "flex"
    return device_type == "cuda" and work.uses_masks and hardware.cuda_graphs is not True


def _footprint(model: Denoiser, work: Workload, dtype: torch.dtype, chunk_logits: int) -> MemoryEstimate:
    return MemoryEstimate(model, work.dims, dtype, chunk_logits, _MOST_PASSES_A_STAGE)


def _chunk_logits(model: Denoiser, gpu_memory: float) -> int:
    """Each chunk costs a dozen launches, and a pass over the whole head's gradient, so large ones are faster."""
    return max(
        _LEAST_CHUNK_LOGITS, model.head().numel() // 4, int(_CHUNK_MAY_TAKE * gpu_memory / BYTES_A_LOGIT)
    )
