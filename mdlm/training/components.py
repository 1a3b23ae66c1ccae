"""The objects that a config names. Building them checks every key, and fetches neither data nor weights."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from mdlm.checkpoint.model import meta_model
from mdlm.config import environment
from mdlm.config.instantiate import check_component, checked, instantiate
from mdlm.config.settings import (
    HubSettings,
    RunSettings,
    SaveSettings,
    TrainerSettings,
    hub_settings,
    run_settings,
)
from mdlm.data import Constant, Curriculum, Files
from mdlm.diagnostics import Diagnostic
from mdlm.diffusion import Objective, Tweak, Tweaked
from mdlm.errors import UserError
from mdlm.loss import CrossEntropy
from mdlm.models import Denoiser, LoRA
from mdlm.optim import WholeMatrices, parameter_groups
from mdlm.parallel.hardware import Hardware
from mdlm.parallel.stage import allowed
from mdlm.sampling import Sampler
from mdlm.tracking import Tracker
from mdlm.training.stored_run import OBJECTIVE_PARTS
from mdlm.training.tasks import PostTraining, Task
from mdlm.vocabulary import Vocabulary


@dataclass(frozen=True)
class Components:
    config: dict[str, Any]
    run: RunSettings
    trainer: TrainerSettings
    save: SaveSettings
    hub: HubSettings
    hardware: Hardware
    task: Task
    adapter: LoRA | None
    objective: Objective
    make_optimizer: Callable[[list[dict[str, Any]]], torch.optim.Optimizer]
    lr_schedule: Callable[[int, int], float]  # (step, steps) to a share of the peak learning rate
    curriculum: Curriculum
    data: Any  # its `open` gives the corpus
    sampler: Sampler
    trackers: dict[str, Tracker]
    diagnostics: dict[str, Diagnostic]


def instantiate_components(config: dict[str, Any]) -> Components:
    environment.hide_in_messages(config)
    return Components(
        config=config,
        run=run_settings(config),
        trainer=TrainerSettings(**checked(TrainerSettings, config["trainer"], "trainer")),
        save=SaveSettings(**checked(SaveSettings, config["save"], "save")),
        hub=hub_settings(config),
        hardware=_instantiate(config, "hardware"),
        task=_instantiate(config, "task"),
        adapter=_instantiate(config, "adapter"),
        objective=_objective(config),
        make_optimizer=_instantiate(config, "optimizer"),
        lr_schedule=_instantiate(config, "lr_schedule"),
        curriculum=_instantiate(config, "curriculum"),
        data=_instantiate(config, "data"),
        sampler=_instantiate(config, "sampler"),
        trackers=_instantiate_each(config, "tracker", Tracker),
        diagnostics=_instantiate_each(config, "diagnostics", Diagnostic),
    )


def check_without_data(config: dict[str, Any], needs_data_path: bool = True) -> None:
    """Refuse keys that contradict each other. A made-up vocabulary spares the wait for a corpus or for weights."""
    components = instantiate_components(config)
    hardware = components.hardware
    data = components.data
    if not isinstance(components.task, Task):
        raise UserError(f"task._target_={config['task']['_target_']} must subclass mdlm.training.tasks.Task.")
    if hardware.loss == "cut" and not CrossEntropy.is_plain(components.task.loss):
        raise UserError(
            "hardware.loss=cut never forms the logits, and task.loss reads them. Drop one of them."
        )
    for diagnostic in components.diagnostics.values():
        diagnostic.check(hardware.device_type)
    model = meta_model(
        config["model"], getattr(data, "synthetic_vocabulary", Vocabulary(2, 2)), components.adapter
    )
    _check_adapter(components)
    _check_segments(config, model)
    if isinstance(components.task, PostTraining):
        _check_post_training(components, model)
    components.make_optimizer(parameter_groups(model, WholeMatrices()))
    allowed(hardware.candidate_dims, model, [components.trainer.seq_len])
    if hardware.precision == "float8":
        hardware.float8.check(model, hardware.candidate_dims[0])
    if not components.run.dry_run:
        if needs_data_path and isinstance(data, Files):
            data.required_path()
        hardware.check_available()


def _check_adapter(components: Components) -> None:
    if components.adapter is None:
        return
    hardware = components.hardware
    if not (components.run.init_from or components.run.resume_from):
        raise UserError("adapter=lora freezes a model, and none is named. Add init_from=RUN_OR_MODEL.")
    if hardware.precision == "float8":
        raise UserError("adapter=lora keeps its base in bf16, so drop hardware.precision=float8.")
    if hardware.candidate_dims[0].tensor > 1:
        raise UserError(
            "hardware.mesh.tensor cannot split adapter=lora. Use shard, context or pipeline instead."
        )


def _check_post_training(components: Components, model: Denoiser) -> None:
    name = type(components.task).__name__
    dims = components.hardware.candidate_dims[0]
    if not (components.run.init_from or components.run.resume_from):
        raise UserError(
            f"{name} goes on from a trained model, and none is named. Add init_from=RUN_OR_MODEL."
        )
    obstacles = {
        f"hardware.mesh.{axis}": getattr(dims, axis) > 1 for axis in ("tensor", "context", "pipeline")
    }
    obstacles["hardware.mesh.context"] |= len(components.hardware.candidate_dims) > 1
    obstacles["hardware.precision=float8"] = components.hardware.precision == "float8"
    obstacles["a curriculum"] = not isinstance(components.curriculum, Constant)
    obstacles["a network that reads the noise level"] = model.reads_time
    if obstacle := next(filter(obstacles.get, obstacles), None):
        raise UserError(
            f"{name} cannot run with {obstacle}. Go without it: on many devices, use shard or replicate."
        )


def _check_segments(config: Mapping[str, Any], model: Denoiser) -> None:
    if model.isolates_segments:
        return
    keys = [
        f"data.{key}"
        for key in ("pack_conversations", "isolate_documents", "random_shift")
        if config["data"].get(key)
    ]
    if config["hardware"].get("attention") == "flex":
        keys.append("hardware.attention=flex")
    if keys:
        raise UserError(f"An encoder takes one text a sequence, with any padding after it. Drop {keys[0]}.")


def _objective(config: Mapping[str, Any]) -> Objective:
    for part in OBJECTIVE_PARTS:  # on their own first, so that an error names the key as it was typed
        _instantiate(config, part)
    objective = _instantiate(config, "objective")
    tweaks = _instantiate_each(config, "tweaks", Tweak)
    return Tweaked(objective, tweaks.values()) if tweaks else objective


def _instantiate(config: Mapping[str, Any], group: str) -> Any:
    check_component(config.get(group), group)
    return instantiate(config[group], group)


def _instantiate_each(config: Mapping[str, Any], group: str, kind: type) -> dict[str, Any]:
    """Build a group of which several options can be chosen at once."""
    built = instantiate(config.get(group) or {}, group)
    for name, component in built.items():
        if not isinstance(component, kind):
            raise UserError(
                f"{group}.{name} is not a {kind.__name__}. Choose it with {group}=NAME or '{group}=[NAME,NAME]', "
                f"or name a subclass in +{group}.{name}._target_."
            )
    return built
