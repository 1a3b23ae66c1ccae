"""Resolves every `auto` of the `hardware` group for one model and one run.

Choices depend on totals (the run's whole length, the device's whole memory), never on a measurement or on
what is free, so a resumed run makes the same ones and continues bit for bit.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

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
from mdlm.models import Denoiser, Role
from mdlm.models.attention import block_mask, dense_mask
from mdlm.models.lora import FACTORS, stored_parameters
from mdlm.parallel import devices, kernels
from mdlm.parallel.float8 import Float8
from mdlm.parallel.hardware import Auto, Hardware, PlannedDevice
from mdlm.parallel.mesh import ParallelDims
from mdlm.parallel.world import DistContext

_USABLE_MEMORY = 0.85  # the rest is for fragmentation, kernels' workspaces and communication
# Past this many tokens a larger micro-batch is no faster; on a CPU it falls out of the caches.
_ENOUGH_TOKENS = {"cpu": 2**11, "mps": 2**14, "cuda": 2**17}
# Compiling repays its time from about a minute of eager work, which is this much arithmetic on a device.
_COMPILE_FROM_FLOPS = {"cpu": 1e13, "mps": math.inf, "cuda": 5e15}
# Without AMX, SDPA's fused CPU kernel is 2 to 4 times slower in bf16 than its plain products. Those keep
# length × length scores, so they are used only up to this length.
_UNFUSED_ATTENTION_UP_TO = 512
# A GPU does this much, a layer's forward and backward pass, in about the time that Python takes to launch it.
_GRAPHS_UP_TO_FLOPS = 2e11
_MIN_CHUNK_LOGITS = 2**24
_BYTES_PER_LOGIT = 12  # of a chunk: the logits, their softmax in float32, and their gradient
_KEPT_ACTIVATIONS = {"none": 1, "ops": 0.5, "full": 0}  # by `hardware.activation_checkpoint`
_CHUNK_MAY_TAKE = 1 / 16  # of a GPU's memory
_DEFERRING_MAY_TAKE = 0.25  # of the memory that is left for activations
# A pipeline stands idle while it fills and drains, so it wants many micro-batches for each stage. But its schedule
# keeps buffers for all of them, so a longer step runs in several rounds.
_MICRO_BATCHES_PER_STAGE = 4
_MAX_MICRO_BATCHES_PER_STAGE = 8


@dataclass(frozen=True)
class Workload:
    """What a run asks of one rank."""

    seq_len: int  # of the sequences that `hardware.micro_batch_size` counts
    longest: int  # of any phase of the curriculum
    expansion: float  # tokens through the network for each token of data
    uses_masks: bool
    flops: float
    step_tokens: float = math.inf  # of data, in the largest step
    dims: ParallelDims = field(default_factory=ParallelDims)
    needs_logits: bool = False  # the loss is not the plain cross-entropy
    other_copies: float = 0  # of the weights, on each device and in the precision of the products
    has_few_shapes: bool = True  # else compiling would not repay its time


@dataclass(frozen=True)
class ExecutionPlan:
    dtype: torch.dtype
    recompute: str | int  # activation checkpointing
    micro_batch_tokens: int  # of data, at most; a micro-batch still has at least one sequence
    fits: bool = True  # in memory, by an estimate that errs high
    unfused_attention: bool = False
    compiled: bool = False
    cut_loss: bool = False
    flex: bool = False
    sdpa: str = "auto"
    graphed: bool = False
    defer_reduction: bool = False  # weights stay gathered and gradients unreduced until the last micro-batch
    float8: Float8 | None = None
    async_tensor: bool = False
    chunk_logits: int = _MIN_CHUNK_LOGITS

    def scorer(self, model: Denoiser, device_type: str, loss: Loss | None = None) -> Scorer:
        cross_entropy: LossKernel = ChunkedCrossEntropy(self.chunk_logits, self.compiled)
        if self.cut_loss:
            cross_entropy = CutCrossEntropy(device_type)
        training_loss = None
        if loss is not None and not CrossEntropy.is_plain(loss):
            training_loss = ChunkedLoss(loss, self.chunk_logits)
        make_mask = block_mask if self.flex else dense_mask
        return Scorer(model, cross_entropy, self.dtype, make_mask, training_loss)

    def micro_batches(self, batch_size: int, seq_len: int, dims: ParallelDims) -> int:
        """Return the number of micro-batches in which each rank runs its part of a global batch."""
        sequences = math.ceil(batch_size / dims.readers)
        micro_batch_size = max(1, self.micro_batch_tokens // seq_len)
        count = max(dims.pipeline, math.ceil(sequences / micro_batch_size))
        return count + -count % pipeline_rounds(count, dims.pipeline)

    def eager(self) -> "ExecutionPlan":
        """Return the plan without the kernels that cannot run on the fake tensors of a dry run."""
        return replace(self, compiled=False, cut_loss=False, sdpa="auto", float8=None, async_tensor=False)


def pipeline_rounds(micro_batches: int, stages: int) -> int:
    return math.ceil(micro_batches / (_MAX_MICRO_BATCHES_PER_STAGE * stages)) if stages > 1 else 1


def plan_for_device(hardware: Hardware, model: Denoiser, work: Workload, world: DistContext) -> ExecutionPlan:
    """Return the plan for the devices that are really here. Every rank calls it, and gets the same one."""
    memory = devices.total_memory(world.device) / (world.local_size if world.device.type == "cpu" else 1)
    device = PlannedDevice(world.device, hardware.dtype(world.device), min(world.gather(memory)))
    return with_working_kernels(make_plan(hardware, model, work, device), hardware, world, model)


def make_plan(hardware: Hardware, model: Denoiser, work: Workload, device: PlannedDevice) -> ExecutionPlan:
    """Return the plan for a device that need not be here. Its kernels are untried."""
    plan = _fit_to_memory(_choose_kernels(hardware, work, device), hardware, model, work, device)
    layer_flops = model.flops_per_token(work.longest) / len(model.layers)
    tokens = min(plan.micro_batch_tokens, work.step_tokens) * work.expansion
    graphs_pay = tokens * layer_flops <= _GRAPHS_UP_TO_FLOPS and plan.recompute == "none" and not plan.flex
    graphed = hardware.allows_graphs and plan.compiled and _resolved(hardware.cuda_graphs, graphs_pay)
    return replace(plan, graphed=graphed)


def _choose_kernels(hardware: Hardware, work: Workload, device: PlannedDevice) -> ExecutionPlan:
    """Return a plan with the kernels that were asked for or that suit the device, and no micro-batch yet."""
    on_cuda = device.type == "cuda"
    in_bf16 = device.dtype == torch.bfloat16
    cut_loss = hardware.loss == "cut"
    if hardware.loss == "auto" and on_cuda and in_bf16 and not work.needs_logits:
        # The kernel adds its gradients up in no fixed order.
        cut_loss = not hardware.deterministic and cut.has_exact_kernel()
    flex = hardware.attention == "flex"
    if hardware.attention == "auto":
        flex = on_cuda and work.uses_masks and hardware.cuda_graphs is not True
    is_short = work.longest * work.expansion <= _UNFUSED_ATTENTION_UP_TO
    fused_is_slow = device.type == "cpu" and in_bf16 and not devices.has_amx()
    needs_compile = hardware.cuda_graphs is True or hardware.async_tensor
    compiling_pays = work.has_few_shapes and work.flops >= _COMPILE_FROM_FLOPS[device.type]
    return ExecutionPlan(
        device.dtype,
        recompute="none",
        micro_batch_tokens=0,
        unfused_attention=hardware.sdpa == "auto" and is_short and fused_is_slow,
        compiled=_resolved(hardware.compile, needs_compile or compiling_pays),
        cut_loss=cut_loss,
        flex=flex,
        sdpa=hardware.sdpa,
        float8=hardware.float8 if hardware.precision == "float8" else None,
        async_tensor=hardware.async_tensor,
    )


def _fit_to_memory(
    plan: ExecutionPlan, hardware: Hardware, model: Denoiser, work: Workload, device: PlannedDevice
) -> ExecutionPlan:
    """Choose the loss's chunk, deferred reduction, activation checkpointing and the micro-batch, in that order."""
    dims = work.dims
    # Each chunk costs a dozen launches, and a pass over the whole head's gradient, so large ones are faster.
    chunk_logits = max(_MIN_CHUNK_LOGITS, model.head().numel() // 4)
    if device.type == "cuda":
        chunk_logits = max(chunk_logits, int(_CHUNK_MAY_TAKE * device.memory / _BYTES_PER_LOGIT))
    estimate = MemoryEstimate(model, work, plan)
    free = _USABLE_MEMORY * device.memory - estimate.fixed() - _BYTES_PER_LOGIT * chunk_logits

    asked = 0 if hardware.micro_batch_size == "auto" else hardware.micro_batch_size * work.seq_len
    needed = max(asked, work.longest)  # tokens
    recompute = "full" if hardware.activation_checkpoint == "auto" else hardware.activation_checkpoint
    spare = min(_DEFERRING_MAY_TAKE * free, free - needed * estimate.per_token(recompute))
    defer = dims.ranks > 1 and _resolved(hardware.defer_reduction, estimate.deferred() <= spare)
    if defer:
        free -= estimate.deferred()
    if hardware.activation_checkpoint == "auto" and needed * estimate.per_token("none") <= free:
        recompute = "none"

    fitting = free / estimate.per_token(recompute)
    enough = _ENOUGH_TOKENS[device.type] * dims.spans / work.expansion
    if dims.pipeline > 1:
        enough = min(enough, work.step_tokens / (_MICRO_BATCHES_PER_STAGE * dims.pipeline))
    return replace(
        plan,
        recompute=recompute,
        micro_batch_tokens=asked or max(1, int(min(fitting, enough))),
        fits=fitting >= needed,
        defer_reduction=defer,
        chunk_logits=chunk_logits,
    )


def with_working_kernels(
    plan: ExecutionPlan, hardware: Hardware, world: DistContext, model: Denoiser
) -> ExecutionPlan:
    """Try each fast kernel of the plan, and keep those that work."""
    device = world.device
    dtype = plan.dtype
    classes = model.vocabulary.outputs
    head_dim = getattr(model, "head_dim", 64)

    def works(key: str, fast: str, fallback: str, error: Callable[..., float], *arguments: object) -> bool:
        required = getattr(hardware, key) != "auto"
        setting = f"hardware.{key}={fast}"
        instead = f"hardware.{key}={fallback}"
        return kernels.passes(setting, required, lambda: error(device, *arguments), world, instead)

    if plan.sdpa != "auto":
        works("sdpa", plan.sdpa, "auto", kernels.sdpa_error, dtype, plan.sdpa, head_dim)
    if plan.compiled and not works("compile", "true", "false", kernels.compile_error):
        plan = replace(plan, compiled=False, async_tensor=False)
    if plan.graphed and not works("cuda_graphs", "true", "false", kernels.graphs_error):
        plan = replace(plan, graphed=False)
    if plan.cut_loss and not works("loss", "cut", "chunked", kernels.cut_loss_error, dtype, classes):
        plan = replace(plan, cut_loss=False)
    if plan.flex and not works("attention", "flex", "sdpa", kernels.flex_error, dtype, head_dim):
        plan = replace(plan, flex=False)
    return plan


def _resolved(asked: bool | Auto, under_auto: bool) -> bool:
    return under_auto if asked == "auto" else asked


class MemoryEstimate:
    """Bytes on a device, estimated from the model's widths. It errs high; a dry run counts exactly."""

    def __init__(self, model: Denoiser, work: Workload, plan: ExecutionPlan) -> None:
        self.work = work
        self.plan = plan
        self.dim = model.head().shape[1]
        depth = len(model.layers)
        self.layers = len(work.dims.layers_of(0, depth))  # on the fullest stage
        in_layers = sum(parameter.numel() for parameter in model.layers.parameters())
        self.layer_weights = in_layers / depth / work.dims.tensor  # that a rank computes with
        self.other_weights = sum(parameter.numel() for parameter in model.parameters()) - in_layers
        stored = sum(parameter.numel() for parameter in stored_parameters(model).values())
        self.trained = stored / (in_layers + self.other_weights)  # the share that is no adapter's base
        specs = [spec for name, spec in model.specs().items() if not name.endswith(FACTORS)]
        matrices = [spec for spec in specs if spec.role is Role.HIDDEN]
        self.widths = sum(sum(spec.shape) for spec in matrices) / depth  # of a layer's inputs and outputs
        self.kv_width = sum(sum(spec.parts[1:]) for spec in matrices if len(spec.parts) == 3) / depth

    def fixed(self) -> float:
        """Return what a rank holds whatever the micro-batch. A weight, its gradient and two moments take 16 bytes."""
        dims = self.work.dims
        in_layers = self.layers * self.layer_weights
        itemsize = self.plan.dtype.itemsize
        each = 16 * self.trained + itemsize * (1 - self.trained)
        state = each * (in_layers + self.other_weights / dims.tensor) / (dims.shard * dims.context)
        in_use = itemsize * in_layers * self.trained if dims.ranks == 1 else 16 * self.layer_weights
        state += self.work.other_copies * itemsize * (in_layers + 2 * self.other_weights)
        return state + in_use + max(each, 3 * itemsize) * self.other_weights

    def deferred(self) -> float:
        """Return what it adds to keep weights gathered and gradients unreduced."""
        each = 4 * self.trained + self.plan.dtype.itemsize
        return each * (self.layers * self.layer_weights + self.other_weights)

    def per_token(self, recompute: str | int) -> float:
        """Return the activations in eager mode, for each token of data in a micro-batch."""
        work = self.work
        plan = self.plan
        dims = self.work.dims
        itemsize = plan.dtype.itemsize
        stream = 4 * self.dim / dims.spans
        layer = 1.4 * itemsize * self.widths / dims.spans + 8 * stream
        if work.uses_masks and not plan.flex:  # SDPA keeps a dense mask as floats
            layer += itemsize * work.longest * work.expansion / dims.context
        if dims.tensor > 1:  # the gathered inputs of attention and of the MLP
            layer += 2 * itemsize * self.dim / dims.context
        if dims.context > 1:
            layer += 2 * itemsize * self.kv_width / dims.tensor
        kept = 1 - 1 / recompute if isinstance(recompute, int) else _KEPT_ACTIVATIONS[recompute]
        stored = self.layers * (kept * layer + stream)
        if dims.pipeline > 1:  # with the schedule's buffers, and a micro-batch under way for each stage
            stored = dims.pipeline * (stored + 2 * _MAX_MICRO_BATCHES_PER_STAGE * stream)
        scores = 2 if plan.unfused_attention or plan.sdpa == "math" else 1  # at most as much again
        return scores * (stored + 2 * layer) * work.expansion
