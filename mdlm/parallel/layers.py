"""Changes how a layer runs: tensor parallelism, its attention kernel, activation checkpointing and compile."""

import functools
from collections.abc import Callable, Iterable
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from mdlm.models.attention import compile_static

Forward = Callable[..., Tensor]  # takes the layer, then its inputs

SDPA_KERNELS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "flash4": SDPBackend.FLASH_ATTENTION,  # once activated, it stands in for torch's own
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "math": SDPBackend.MATH,
}
_PRODUCTS = [  # whose results `activation_checkpoint=ops` keeps
    torch.ops.aten.mm.default,
    torch.ops.aten.addmm.default,
    torch.ops.aten._scaled_mm.default,
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default,
    torch.ops.aten._scaled_dot_product_flash_attention.default,
    torch.ops.aten._scaled_dot_product_efficient_attention.default,
    torch.ops.aten._scaled_dot_product_cudnn_attention.default,
]
_keep_products = functools.partial(create_selective_checkpoint_contexts, _PRODUCTS)

# How tensor parallelism treats the modules of a layer, by name.
_COLUMNWISE = ("qkv", "gate_up", "up")
_ROWWISE = ("out", "down")
_SEQUENCE_DIM = {"attention_norm": 1, "mlp_norm": 1, "query_norm": 2, "key_norm": 2}


def tensor_dim(parameter: str) -> int | None:
    """Return the dimension along which tensor parallelism splits a layer's parameter, if it does."""
    *_, module, leaf = parameter.split(".")
    if module in _COLUMNWISE:
        return 0
    return 1 if module in _ROWWISE and leaf == "weight" else None


def is_splittable(layer: nn.Module) -> bool:
    """Return whether the layer has only modules that tensor and context parallelism are known to keep right."""
    known = {*_COLUMNWISE, *_ROWWISE, *_SEQUENCE_DIM}
    owners = {f".{name}".split(".")[-2] for name, _ in layer.named_parameters()}
    is_stock = all(type(module).__module__.startswith(("mdlm.", "torch.")) for module in layer.modules())
    return is_stock and owners <= known


def split(layer: nn.Module, mesh: DeviceMesh, dtype: torch.dtype) -> None:
    """Apply tensor and sequence parallelism (Megatron-LM, arXiv 2205.05198).

    A rank's rows of a fused projection are its slice of each part, as `ShardSpec.boxes` fills them. So its product
    splits as the whole one did, and its query heads meet their own keys.
    """
    styles: dict[str, ParallelStyle] = {}
    module: Any
    for name, module in layer.named_modules():
        kind = name.rpartition(".")[2]
        if kind in _COLUMNWISE:
            module.parts = tuple(rows // mesh.size() for rows in module.parts)
            cast_input(module, dtype)  # before it is gathered
            styles[name] = ColwiseParallel(input_layouts=Shard(1))
        elif kind in _ROWWISE:
            styles[name] = RowwiseParallel(output_layouts=Shard(1))
        elif kind in _SEQUENCE_DIM and list(module.parameters()):
            styles[name] = SequenceParallel(sequence_dim=_SEQUENCE_DIM[kind], use_local_output=True)
    frozen = [name for name, parameter in layer.named_parameters() if not parameter.requires_grad]
    parallelize_module(layer, mesh, styles, src_data_rank=None)
    for name in frozen:  # it thaws the norms
        layer.get_parameter(name).requires_grad_(False)


def enable_async_tensor(mesh: DeviceMesh) -> None:
    """Have the compiler cut each collective of tensor parallelism, and its product, into pieces that overlap."""
    from torch.distributed._symmetric_memory import enable_symm_mem_for_group

    enable_symm_mem_for_group(mesh.get_group().group_name)  # newer versions of torch do so unasked
    torch._inductor.config._micro_pipeline_tp = True


def cast_input(module: nn.Module, dtype: torch.dtype) -> None:
    module.register_forward_pre_hook(lambda _, inputs: inputs[0].to(dtype), prepend=True)


def prepare(
    layers: Iterable[nn.Module],
    recompute: str | int = "none",
    sdpa: str = "auto",
    compiled: bool = False,
    graphed: bool = False,
    has_dtensors: bool = False,
) -> None:
    """Give each layer its SDPA kernel and, for training alone, activation checkpointing and compile."""
    plain = _forward if sdpa == "auto" else _forward_preferring(sdpa)
    # Inductor's patterns would fuse the attention again.
    options = {"pattern_matcher": sdpa != "math", "triton.cudagraphs": graphed}
    selective: Any = {"context_fn": _keep_products} if recompute == "ops" else {}

    def fast(forward: Forward) -> Forward:
        return compile_static(forward, options=options) if compiled else forward

    def recomputed(forward: Forward) -> Forward:
        return lambda *inputs, **named: checkpoint(
            forward, *inputs, use_reentrant=False, **selective, **named
        )

    every = recompute if isinstance(recompute, int) else 1
    for index, layer in enumerate(layers):
        if recompute == "none" or index % every:
            training = fast(plain)
        elif has_dtensors and recompute != "ops":  # a compiled checkpoint cannot save their mesh
            training = recomputed(fast(plain))
        else:
            training = fast(recomputed(plain))
        _replace_forward(layer, training, plain)


def copy_gradients(layers: nn.ModuleList) -> None:
    """Make `.grad` a copy, since a CUDA graph writes its gradients to the same memory in every replay."""
    for parameter in layers.parameters():
        if parameter.requires_grad:
            parameter.register_hook(torch.clone)


def activate(sdpa: str) -> None:
    """Set the switches of an SDPA kernel that hold for the whole process."""
    if sdpa == "flash4":
        torch.nn.attention.activate_flash_attention_impl("FA4")
    if sdpa == "math":
        torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)  # despite its name, for the CPU too


def _forward(layer: nn.Module, *inputs: Any, **named: Any) -> Tensor:
    return type(layer).forward(layer, *inputs, **named)


def _forward_preferring(sdpa: str) -> Forward:
    activate(sdpa)
    # Only a preference, since the flash kernels take no mask, and validation and sampling bring masks.
    fused = [] if sdpa == "math" else [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.FLASH_ATTENTION]
    order = list(dict.fromkeys([SDPA_KERNELS[sdpa], *fused, SDPBackend.MATH]))

    def forward(layer: nn.Module, *inputs: Any, **named: Any) -> Tensor:
        with sdpa_kernel(order, set_priority=True):
            return type(layer).forward(layer, *inputs, **named)

    return forward


def _replace_forward(layer: nn.Module, training: Forward, inference: Forward) -> None:
    # Validation and sampling stay eager: they bring many shapes, and too little work to repay compiling.
    def forward(self: nn.Module, *inputs: Any, **named: Any) -> Tensor:
        if "scored" in named:  # one graph serves every count of them
            torch._dynamo.maybe_mark_dynamic(named["scored"], 0)
        return (training if torch.is_grad_enabled() else inference)(self, *inputs, **named)

    layer.forward = MethodType(forward, layer)
