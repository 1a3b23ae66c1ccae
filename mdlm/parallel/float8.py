"""`hardware.precision=float8`: the layers' products through torchao, with one dynamic scale for each tensor."""

import fnmatch
import importlib.util
import logging
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from mdlm.errors import UserError
from mdlm.models import Denoiser
from mdlm.parallel import devices, layers
from mdlm.parallel.mesh import ParallelDims

_TILE = 16  # the kernels need every width to be a multiple of this


@dataclass(frozen=True)
class Float8:
    """conf/hardware/auto.yaml says what each key means."""

    skip: list[str] = field(default_factory=list)
    all_gather: bool = False
    emulate: bool = False

    def check_available(self, device: torch.device) -> None:
        if importlib.util.find_spec("torchao") is None:
            raise UserError("hardware.precision=float8 needs torchao. Install it: pip install torchao")
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
        self.check_device(name, devices.has_float8(device))

    def check_device(self, name: str, has_float8: bool) -> None:
        if not has_float8 and not self.emulate:
            raise UserError(
                f"hardware.precision=float8 needs a GPU of compute capability 8.9 or more, such as an H100, and this "
                f"run has {name}. Use bf16, or try its rounding, slowly, with hardware.float8.emulate=true."
            )

    def chosen(self, model: Denoiser) -> dict[str, nn.Linear]:
        """Return the linear modules that run in float8. The head is outside the layers, and so never among them."""
        linears = _linears(model)
        skipped = {name for pattern in self.skip for name in fnmatch.filter(linears, pattern)}
        return {name: module for name, module in linears.items() if name not in skipped}

    def check(self, model: Denoiser, dims: ParallelDims) -> None:
        names = list(_linears(model))
        for pattern in self.skip:
            if not fnmatch.filter(names, pattern):
                raise UserError(
                    f"hardware.float8.skip has {pattern}, which matches no layer. Their names are like "
                    f"{', '.join(names[:4])}, and * stands for anything."
                )
        if not self.chosen(model):
            raise UserError("hardware.float8.skip leaves nothing in float8. Use hardware.precision=bf16.")
        tile = _TILE * dims.tensor
        for name, module in self.chosen(model).items():
            if not self.emulate and (module.in_features % tile or module.out_features % tile):
                raise UserError(
                    f"float8 needs widths that are multiples of {tile}, and {name} is {module.out_features} × "
                    f"{module.in_features}. Change the model, or list it in hardware.float8.skip."
                )
            shards = dims.shard * (dims.spans if layers.tensor_dim(f"{name}.weight") == 0 else dims.context)
            if self.all_gather and module.out_features % shards:  # torchao does not pad
                raise UserError(
                    f"hardware.float8.all_gather=true needs equal shards, and the {module.out_features} rows of "
                    f"{name} do not divide by {shards}. Turn it off, or change hardware.mesh."
                )

    def convert(self, model: Denoiser, dtype: torch.dtype) -> None:
        torchao = _torchao_float8()
        chosen = self.chosen(model)
        config = torchao.Float8LinearConfig(
            enable_fsdp_float8_all_gather=self.all_gather,
            emulate=self.emulate,
            pad_inner_dim=not self.emulate,
        )
        torchao.convert_to_float8_training(
            model, module_filter_fn=lambda _, name: name in chosen, config=config
        )
        for name, old in chosen.items():
            new: Any = model.get_submodule(name)
            new.parts = getattr(old, "parts", (old.out_features,))
            layers.cast_input(new, dtype)  # torchao follows autocast only on CUDA


def _torchao_float8() -> Any:
    logging.disable(logging.WARNING)  # on every rank it would list the optional kernels that it cannot load
    try:
        return importlib.import_module("torchao.float8")
    finally:
        logging.disable(logging.NOTSET)


def _linears(model: Denoiser) -> dict[str, nn.Linear]:
    modules = model.layers.named_modules(prefix="layers")
    return {name: module for name, module in modules if isinstance(module, nn.Linear)}
