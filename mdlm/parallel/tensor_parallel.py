"""Tensor and sequence parallelism in a layer (Megatron-LM, arXiv 2205.05198), through DTensor.

Each rank computes some of the heads and some of the MLP's neurons for all tokens, and the norms and the residual
stream for some of the tokens.
"""

from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

from mdlm.parallel import layers

_OPENING, _CLOSING = ("qkv", "gate_up", "up"), ("out", "down")
_NORMS = {"attention_norm": 1, "mlp_norm": 1, "query_norm": 2, "key_norm": 2}  # where their input is cut


def cut_dimension(parameter: str) -> int | None:
    *_, module, leaf = parameter.split(".")
    if module in _OPENING:
        return 0
    return 1 if module in _CLOSING and leaf == "weight" else None


def unplanned(layer: nn.Module) -> list[str]:
    """The parameters that `split` would not know how to treat."""
    known = {*_OPENING, *_CLOSING, *_NORMS}
    return [name for name, _ in layer.named_parameters() if f".{name}".split(".")[-2] not in known]


def split(layer: nn.Module, mesh: DeviceMesh, dtype: torch.dtype) -> None:
    """A rank's rows of a fused projection are its share of each part, as `Holding.boxes` fills them. So its
    product splits as the whole one did, and its query heads meet their own keys."""
    plan: dict[str, ParallelStyle] = {}
    module: Any
    for name, module in layer.named_modules():
        kind = name.rpartition(".")[2]
        if kind in _OPENING:
            module.parts = tuple(rows // mesh.size() for rows in module.parts)
            layers.cast_input(module, dtype)  # before it is gathered
            plan[name] = ColwiseParallel(input_layouts=Shard(1))
        elif kind in _CLOSING:
            plan[name] = RowwiseParallel(output_layouts=Shard(1))
        elif kind in _NORMS and list(module.parameters()):
            plan[name] = SequenceParallel(sequence_dim=_NORMS[kind], use_local_output=True)
    frozen = [name for name, parameter in layer.named_parameters() if not parameter.requires_grad]
    parallelize_module(layer, mesh, plan, src_data_rank=None)
    for name in frozen:  # it thaws the norms
        layer.get_parameter(name).requires_grad_(False)


def overlap_with_products(mesh: DeviceMesh) -> None:
    """Asynchronous tensor parallelism: the compiler cuts each collective and its product into pieces that overlap."""
    from torch.distributed._symmetric_memory import enable_symm_mem_for_group

    enable_symm_mem_for_group(mesh.get_group().group_name)  # newer versions of torch do so unasked
    torch._inductor.config._micro_pipeline_tp = True
