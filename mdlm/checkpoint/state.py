"""What training changes, and its translation to and from named tensors. The names do not depend on the layout."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from mdlm.checkpoint import tensors
from mdlm.checkpoint.folders import Manifest
from mdlm.checkpoint.loading import read_into
from mdlm.errors import UserError
from mdlm.models.lora import stored_parameters
from mdlm.optim import WeightAverage
from mdlm.parallel.model import ParallelModel
from mdlm.parallel.shards import LocalShard, local

TRAINING = "training"  # the subfolder with all that only a resume needs


class TrainState:
    """All that training changes. Data and noise follow from the step, so they have no state."""

    def __init__(
        self, model: ParallelModel, optimizer: torch.optim.Optimizer, ema_decay: float | None
    ) -> None:
        self.model = model
        self.optimizer = optimizer
        self.stored_names = list(stored_parameters(model.plain))  # of all ranks; a frozen base is left out
        self.weights = {name: model.weights[name] for name in self.stored_names if name in model.weights}
        shards = {name: local(weight.detach()) for name, weight in self.weights.items()}
        self.average = WeightAverage(shards, ema_decay) if ema_decay else None
        device = model.world.device
        self.skipped = torch.zeros(2, device=device)  # steps: in all, and in a row
        self.smoothed = torch.zeros(2, device=device)  # decaying sums of the loss and of its divisor

    @property
    def skipped_in_a_row(self) -> int:
        return int(self.skipped[1])

    @property
    def final_weights(self) -> dict[str, Tensor]:
        """Return the weights that validation scores and the user gets."""
        return self.average.averages if self.average else self.weights


@dataclass(frozen=True)
class Snapshot:
    """This rank's part of a checkpoint. No block is in the snapshots of two ranks."""

    model: dict[str, LocalShard]
    training: dict[str, LocalShard]
    optimizer: dict[str, Any]  # for the manifest


def capture(state: TrainState) -> Snapshot:
    """Return views of the state, not copies. Every rank calls it."""
    model = state.model
    names = [name for name in state.weights if name in model.counted]
    training, optimizer = _capture_optimizer(state, names)
    if state.average:
        training |= {f"weights/{name}": model.local_shard(name, model.weights[name]) for name in names}
    if model.world.is_main:
        training["skipped"] = LocalShard.whole(state.skipped)
        training["smoothed"] = LocalShard.whole(state.smoothed)
    final = {name: model.local_shard(name, state.final_weights[name]) for name in names}
    return Snapshot(final, training, optimizer)


def restore(state: TrainState, folder: Path, with_optimizer: bool = True) -> None:
    """Read a checkpoint. Under an adapter, the base is read apart."""
    manifest = Manifest.read(folder)
    tensors.check_fit(folder, stored_parameters(state.model.plain))
    tensors.read(folder, _shards(state.model, state.weights))
    if state.average:
        tensors.read(folder, _shards(state.model, state.average.averages))
    wanted = {"skipped": LocalShard.whole(state.skipped), "smoothed": LocalShard.whole(state.smoothed)}
    if manifest.averaged:
        shards = _shards(state.model, state.weights)
        wanted |= {f"weights/{name}": shard for name, shard in shards.items()}
    if with_optimizer:
        wanted |= _allocate_optimizer(state, manifest.optimizer, folder)
    tensors.read(folder / TRAINING, wanted)


def load_weights(state: TrainState, folders: Sequence[Path], new: Collection[str] = ()) -> None:
    """Read a stored model into the weights and their average. The parameters in `new` keep their values."""
    read_weights(state.model, folders, new)
    if state.average:
        for name, average in state.average.averages.items():
            average.copy_(state.average.weights[name])


def read_weights(model: ParallelModel, folders: Sequence[Path], new: Collection[str] = ()) -> None:
    """`folders` are a model's and then those of any adapters over it."""
    tensors.check_fit(folders[0], {name: p for name, p in model.plain.named_parameters() if name not in new})
    read_into(folders, _shards(model, model.weights, new))


def _shards(
    model: ParallelModel, weights: Mapping[str, Tensor], without: Collection[str] = ()
) -> dict[str, LocalShard]:
    return {name: model.local_shard(name, weight) for name, weight in weights.items() if name not in without}


def _capture_optimizer(state: TrainState, names: list[str]) -> tuple[dict[str, LocalShard], dict[str, Any]]:
    """Return this rank's shards of the optimiser's state, and a description of every rank's."""
    model = state.model
    shards = {}
    slots: dict[str, dict[str, Any]] = {}
    for name in names:
        weight = model.weights[name]
        for slot, value in state.optimizer.state.get(weight, {}).items():
            description = _describe(slot, value, weight)
            slots.setdefault(name, {})[slot] = description
            if not isinstance(value, Tensor):
                continue
            key = f"optimizer/{name}/{slot}"
            if description.get("local") or (value.shape == weight.shape and not description.get("copied")):
                shards[key] = model.local_shard(name, value)
            elif model.shard_specs[name].has_corner(
                model.world.rank
            ):  # one rank writes what all of them hold
                shards[key] = LocalShard.whole(value.detach())
    slots = {name: found for of_rank in model.world.gather(slots) for name, found in of_rank.items()}

    # Some optimisers count steps in their groups. The settings themselves come from the config.
    groups = [
        {
            key: value
            for key, value in group.items()
            if isinstance(value, int | float)
            and value != state.optimizer.defaults.get(key)
            and key not in ("lr", "weight_decay")
        }
        for group in state.optimizer.param_groups
    ]
    return shards, {"slots": slots, "groups": groups}


def _describe(slot: str, value: Any, weight: Tensor) -> Any:
    """Return the manifest's entry for one slot of the optimiser's state: a number itself, or a tensor's kind.

    Beside a sharded weight, a plain tensor is either this rank's `local` part or `copied` on every rank.
    """
    if isinstance(value, int | float | str | None):
        return value
    if not isinstance(value, Tensor):
        raise UserError(f"The optimiser's state {slot} cannot be saved. Keep it in a tensor or a number.")
    if isinstance(value, DTensor) and value.shape != weight.shape:
        raise UserError(
            f"The optimiser's state {slot} is sharded in a shape of its own, and cannot be saved. "
            "Give it the parameter's shape, or keep all of it on every rank."
        )
    if isinstance(weight, DTensor) and not isinstance(value, DTensor):
        kind = "local" if value.shape == local(weight).shape else "copied"
        return {"tensor": True, kind: True}
    return {"tensor": True}


def _allocate_optimizer(state: TrainState, saved: dict[str, Any], folder: Path) -> dict[str, LocalShard]:
    """Give a new optimiser the state that a checkpoint lists, and return its tensors for the reader to fill."""
    stored = tensors.stored(folder / TRAINING)
    is_fused = any(state.optimizer.defaults.get(key) for key in ("fused", "capturable"))
    shards = {}
    for name, weight in state.model.weights.items():
        for slot, description in saved["slots"].get(name, {}).items():
            if not isinstance(description, dict):
                state.optimizer.state[weight][slot] = description
                continue
            key = f"optimizer/{name}/{slot}"
            shape, dtype = stored[key]
            if shape == weight.shape and not description.get("copied"):
                tensor = torch.zeros_like(local(weight) if description.get("local") else weight, dtype=dtype)
                shards[key] = state.model.local_shard(name, tensor)
            else:
                # Torch's own rule: a step count stays on the host unless the kernel is fused.
                device = "cpu" if slot == "step" and not is_fused else weight.device
                tensor = torch.empty(shape, dtype=dtype, device=device)
                shards[key] = LocalShard.whole(tensor)
            state.optimizer.state[weight][slot] = tensor
    for group, values in zip(state.optimizer.param_groups, saved["groups"], strict=True):
        group.update(values)
    return shards
