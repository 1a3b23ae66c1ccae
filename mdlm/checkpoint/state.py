"""A run's state as named tensors and a little JSON. The names do not depend on the layout."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from mdlm.checkpoint import tensors
from mdlm.checkpoint.folders import Manifest
from mdlm.errors import UserError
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
        shards = {name: local(weight.detach()) for name, weight in model.weights.items()}
        self.average = WeightAverage(shards, ema_decay) if ema_decay else None
        self.skipped = torch.zeros(2, device=model.world.device)  # steps: in all, and in a row
        self.smoothed = torch.zeros(
            2, device=model.world.device
        )  # decaying sums of the loss and of its divisor

    @property
    def skipped_in_a_row(self) -> int:
        return int(self.skipped[1])

    @property
    def final_weights(self) -> dict[str, Tensor]:
        """The weights that validation scores and the user gets."""
        return self.average.averages if self.average else self.model.weights


@dataclass(frozen=True)
class State:
    """This rank's part. No block is in the state of two ranks."""

    model: dict[str, LocalShard]
    training: dict[str, LocalShard]
    optimizer: dict[str, Any]


def capture(train_state: TrainState) -> State:
    """All ranks call it."""
    parallel_model, world = train_state.model, train_state.model.world
    weights = {
        name: weight for name, weight in train_state.model.weights.items() if name in parallel_model.counted
    }
    training: dict[str, LocalShard] = {}
    copied = {"skipped": train_state.skipped, "smoothed": train_state.smoothed} if world.is_main else {}
    if train_state.average:
        training |= {
            f"weights/{name}": parallel_model.local_shard(name, weight) for name, weight in weights.items()
        }
    slots: dict[str, dict[str, Any]] = {}
    for name, weight in weights.items():
        for slot, value in train_state.optimizer.state.get(weight, {}).items():
            if isinstance(value, Tensor):
                key, tensor, value = f"optimizer/{name}/{slot}", value, _described(slot, value, weight)
                if value.get("local") or (tensor.shape == weight.shape and not value.get("copied")):
                    training[key] = parallel_model.local_shard(name, tensor)
                elif parallel_model.shard_specs[name].has_corner(world.rank):
                    copied[key] = tensor
            elif not isinstance(value, int | float | str | None):
                raise UserError(
                    f"The optimiser's state {slot} cannot be saved. Keep it in a tensor or a number."
                )
            slots.setdefault(name, {})[slot] = value
    training |= {key: LocalShard.whole(value.detach()) for key, value in copied.items()}
    slots = {name: held for of_rank in world.gather(slots) for name, held in of_rank.items()}
    # Some optimisers count steps in their groups. The settings themselves come from the config.
    defaults = train_state.optimizer.defaults
    groups = [
        {
            key: value
            for key, value in group.items()
            if isinstance(value, int | float)
            and value != defaults.get(key)
            and key not in ("lr", "weight_decay")
        }
        for group in train_state.optimizer.param_groups
    ]
    model = {name: parallel_model.local_shard(name, train_state.final_weights[name]) for name in weights}
    return State(model, training, {"slots": slots, "groups": groups})


def _described(slot: str, state: Tensor, weight: Tensor) -> dict[str, bool]:
    """Beside a sharded weight, a plain tensor is this rank's `local` part, or else `copied` on every rank."""
    if isinstance(state, DTensor) and state.shape != weight.shape:
        raise UserError(
            f"The optimiser's state {slot} is sharded in a shape of its own, and cannot be saved. "
            "Give it the parameter's shape, or keep all of it on every rank."
        )
    if isinstance(weight, DTensor) and not isinstance(state, DTensor):
        return {"tensor": True, "local" if state.shape == local(weight).shape else "copied": True}
    return {"tensor": True}


def load_weights(train_state: TrainState, folder: Path, new: Collection[str] = ()) -> None:
    """The parameters in `new` are not in `folder`, and keep their values."""
    parallel_model = train_state.model
    tensors.check_fit(
        folder, {name: p for name, p in parallel_model.plain.named_parameters() if name not in new}
    )
    for weights in (
        (train_state.model.weights, train_state.average.averages)
        if train_state.average
        else (train_state.model.weights,)
    ):
        tensors.read(
            folder,
            {name: parallel_model.local_shard(name, w) for name, w in weights.items() if name not in new},
        )


def read_weights(model: ParallelModel, folder: Path) -> None:
    tensors.check_fit(folder, dict(model.plain.named_parameters()))
    tensors.read(folder, {name: model.local_shard(name, weight) for name, weight in model.weights.items()})


def restore(train_state: TrainState, folder: Path, with_optimizer: bool = True) -> None:
    manifest = Manifest.read(folder)
    load_weights(train_state, folder)
    wanted: dict[str, Tensor | LocalShard] = {"skipped": train_state.skipped}
    if "smoothed" in tensors.stored(folder / TRAINING):  # older checkpoints lack it
        wanted["smoothed"] = train_state.smoothed
    if manifest.averaged:
        wanted |= {
            f"weights/{name}": train_state.model.local_shard(name, w)
            for name, w in train_state.model.weights.items()
        }
    if with_optimizer:
        wanted |= _make_optimizer_state(train_state, manifest.optimizer, folder)
    tensors.read(folder / TRAINING, wanted)


def _make_optimizer_state(
    train_state: TrainState, saved: dict[str, Any], folder: Path
) -> dict[str, LocalShard]:
    """A new optimiser has no state for the reader to fill, so give it what the checkpoint lists."""
    stored, made = tensors.stored(folder / TRAINING), {}
    fused = any(train_state.optimizer.defaults.get(key) for key in ("fused", "capturable"))
    for name, weight in train_state.model.weights.items():
        for slot, value in saved["slots"].get(name, {}).items():
            if isinstance(value, dict):
                key = f"optimizer/{name}/{slot}"
                shape, dtype = stored[key]
                if shape == weight.shape and not value.get("copied"):
                    value = torch.zeros_like(local(weight) if value.get("local") else weight, dtype=dtype)
                    made[key] = train_state.model.local_shard(name, value)
                else:
                    # Torch's own rule: a step count stays on the host unless the kernel is fused.
                    device = "cpu" if slot == "step" and not fused else weight.device
                    value = torch.empty(shape, dtype=dtype, device=device)
                    made[key] = LocalShard.whole(value)
            train_state.optimizer.state[weight][slot] = value
    for group, values in zip(train_state.optimizer.param_groups, saved["groups"], strict=True):
        group.update(values)
    return made
