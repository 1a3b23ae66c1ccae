"""Keeps the initial values that a user's constructor gives its parameters.

A model is built on the meta device, which holds no values, and each rank then draws its own shard from `specs`. A
user's class is therefore also built for real, once. Its linear and embedding layers start from their specs in place
of torch's default, and whatever the constructor does to them, or to any other parameter, stands.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from mdlm.errors import UserError
from mdlm.models.denoiser import Denoiser, ParameterSpec

_TORCH_DEFAULTS = (nn.Linear.reset_parameters, nn.Embedding.reset_parameters)
_EMPTY = (torch.ops.aten.empty, torch.ops.aten.empty_like, torch.ops.aten.new_empty)


def needs_constructor(model: Denoiser) -> bool:
    return not (type(model).__module__.startswith("mdlm.") or model.specs_are_complete)


def check_memory(model: Denoiser, memory: float) -> None:
    needed = sum(parameter.nbytes for parameter in model.parameters())
    if needs_constructor(model) and needed > memory / 2:
        raise UserError(
            f"To keep the initial values that {type(model).__name__} gives its parameters, it must be built whole "
            f"once, and its {needed / 2**30:,.1f} GiB are too much for this machine. Return those values from "
            "specs(), and set specs_are_complete = True in the class."
        )


def constructed_weights(build: Callable[[], Denoiser], seed: int) -> dict[str, Tensor]:
    """Return the whole initial value of each parameter of the model that `build` constructs."""
    layers: list[nn.Module] = []
    with torch.device("meta"), _replacing_default_init(layers.append):
        meta_model = build()
    specs = meta_model.specs()
    names = {module: name for name, module in meta_model.named_modules()}
    in_order = iter(layers)
    from_specs = set()

    def initial(name: str) -> Tensor:
        return specs[name].initial(seed, name, range(specs[name].shape[0]))

    def fill(layer: nn.Module) -> None:
        prefix = names.get(next(in_order, nn.Module()))
        type(layer).reset_parameters(layer)  # type: ignore[attr-defined]
        for name, parameter in layer.named_parameters(prefix) if prefix else ():
            if name in specs and specs[name].shape == parameter.shape:
                parameter.data.copy_(initial(name))
                from_specs.add(name)
        if isinstance(layer, nn.Embedding) and layer.padding_idx is not None:
            layer.weight.data[layer.padding_idx] = 0

    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        with _EmptyIsNaN(), _replacing_default_init(fill):
            model = build()
        for name, parameter in model.named_parameters():
            if name not in from_specs and _is_declared(meta_model, name, specs[name]):
                parameter.data.copy_(initial(name))
            elif parameter.isnan().any():
                parameter.data.copy_(parameter.where(~parameter.isnan(), initial(name)))
        model.is_initialised = True
        with torch.no_grad():
            model.initialise(seed)  # for a class that overrides it
    return {name: parameter.detach() for name, parameter in model.named_parameters()}


def _is_declared(model: Denoiser, name: str, spec: ParameterSpec) -> bool:
    """Return whether an override of `specs` gives this parameter a value, and not only a role."""
    try:
        default = Denoiser._spec(model, name, model.get_parameter(name))
    except UserError:
        default = ParameterSpec(spec.role, spec.shape)
    is_custom = type(spec) is not ParameterSpec or spec.given is not None
    return is_custom or (spec.mean, spec.std) != (default.mean, default.std)


@contextmanager
def _replacing_default_init(initialise: Callable[[nn.Module], None]) -> Iterator[None]:
    """Make each new linear or embedding layer call `initialise` in place of its `reset_parameters`."""
    seen: dict[nn.Module, None] = {}

    def intercept(layer: Any, name: str, parameter: Tensor) -> None:
        def once() -> None:
            del layer.reset_parameters
            initialise(layer)

        if layer not in seen and getattr(type(layer), "reset_parameters", None) in _TORCH_DEFAULTS:
            seen[layer] = None
            layer.reset_parameters = once

    with nn.modules.module.register_module_parameter_registration_hook(intercept):
        yield


class _EmptyIsNaN(TorchDispatchMode):
    """Marks uninitialised memory, so that it is not taken for a value."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.overloadpacket in _EMPTY and result.is_floating_point():
            result.fill_(math.nan)
        return result
