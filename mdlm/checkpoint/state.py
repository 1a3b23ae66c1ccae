"""A learner's state as named tensors and a little JSON. The names do not depend on the layout."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mdlm.checkpoint import tensors
from mdlm.checkpoint.folders import Manifest
from mdlm.errors import UserError
from mdlm.learner import Learner

TRAINING = "training"  # the subfolder with all that only a resume needs


@dataclass(frozen=True)
class State:
    model: dict[str, Tensor]
    training: dict[str, Tensor]
    optimizer: dict[str, Any]


def capture(learner: Learner) -> State:
    training = {"skipped": learner.skipped, "smoothed": learner.smoothed}
    if learner.average:
        training |= {f"weights/{name}": weight for name, weight in learner.weights.items()}
    slots: dict[str, dict[str, Any]] = {}
    for name, weight in learner.weights.items():
        for slot, value in learner.optimizer.state.get(weight, {}).items():
            if isinstance(value, Tensor):
                training[f"optimizer/{name}/{slot}"] = value
                value = {"tensor": True}
            elif not isinstance(value, int | float | str | None):
                raise UserError(
                    f"The optimiser's state {slot} cannot be saved. Keep it in a tensor or a number."
                )
            slots.setdefault(name, {})[slot] = value
    # Some optimisers count steps in their groups. The settings themselves come from the config.
    defaults = learner.optimizer.defaults
    groups = [
        {
            key: value
            for key, value in group.items()
            if isinstance(value, int | float)
            and value != defaults.get(key)
            and key not in ("lr", "weight_decay")
        }
        for group in learner.optimizer.param_groups
    ]
    model = {name: weight.detach() for name, weight in learner.final_weights.items()}
    return State(
        model, {name: t.detach() for name, t in training.items()}, {"slots": slots, "groups": groups}
    )


def load_weights(learner: Learner, folder: Path) -> None:
    tensors.check_fit(folder, learner.weights)
    tensors.read(folder, learner.weights)
    if learner.average:
        tensors.read(folder, learner.average.averages)


def restore(learner: Learner, folder: Path, with_optimizer: bool = True) -> None:
    manifest = Manifest.read(folder)
    load_weights(learner, folder)
    wanted = {"skipped": learner.skipped}
    if "smoothed" in tensors.stored(folder / TRAINING):  # older checkpoints lack it
        wanted["smoothed"] = learner.smoothed
    if manifest.averaged:
        wanted |= {f"weights/{name}": weight for name, weight in learner.weights.items()}
    if with_optimizer:
        wanted |= _make_optimizer_state(learner, manifest.optimizer, folder)
    tensors.read(folder / TRAINING, wanted)


def _make_optimizer_state(learner: Learner, saved: dict[str, Any], folder: Path) -> dict[str, Tensor]:
    """A new optimiser has no state for the reader to fill, so give it what the checkpoint lists."""
    stored, made = tensors.stored(folder / TRAINING), {}
    fused = any(learner.optimizer.defaults.get(key) for key in ("fused", "capturable"))
    for name, slots in saved["slots"].items():
        weight = learner.weights[name]
        for slot, value in slots.items():
            if isinstance(value, dict):
                key = f"optimizer/{name}/{slot}"
                shape, dtype = stored[key]
                if shape == weight.shape:
                    made[key] = torch.empty_like(weight, dtype=dtype)  # sharded as the weight is
                else:
                    # Torch's own rule: a step count stays on the host unless the kernel is fused.
                    device = "cpu" if slot == "step" and not fused else weight.device
                    made[key] = torch.empty(shape, dtype=dtype, device=device)
                value = made[key]
            learner.optimizer.state[weight][slot] = value
    for group, values in zip(learner.optimizer.param_groups, saved["groups"], strict=True):
        group.update(values)
    return made
