"""The few lines that say what a run is about to do."""

import logging
import math
import textwrap
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from rich.filesize import decimal

from mdlm.checkpoint.folders import STEPS
from mdlm.config.instantiate import instantiate
from mdlm.data.files import describe_download
from mdlm.data.manifest import counted
from mdlm.hub.repo import FREE_QUOTA
from mdlm.models import Role
from mdlm.models.lora import stored_parameters
from mdlm.parallel import devices
from mdlm.parallel.plan import ExecutionPlan
from mdlm.training.resolve import Resolved, downloads
from mdlm.training.spec import RunSpec, make_spec, workload
from mdlm.training.start import Start

log = logging.getLogger(__name__)


def line(label: str, text: str) -> None:
    log.info(f"{label:10}{textwrap.indent(text, ' ' * 10).lstrip()}")


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"cpu ({counted(torch.get_num_threads(), 'thread')})" if device.type == "cpu" else device.type


def show_before_download(planned: Resolved) -> None:
    """Say what a run will download and how long it will take, before the download starts."""
    show_downloads(planned.config)
    depends_on_data = "trainer.steps" in planned.derived and not planned.config["trainer"]["tokens"]
    if not depends_on_data:
        show_time(make_spec(planned.config, planned.corpus))


def show_downloads(config: Mapping[str, Any]) -> None:
    data = instantiate(config["data"], "data")
    for key, address in downloads(config).items():
        line("download", describe_download(data, key, address))


def show_derived(derived: Mapping[str, Any]) -> None:
    if derived:
        line("derived", textwrap.fill(" ".join(f"{key}={value}" for key, value in derived.items()), 100))


def show_time(spec: RunSpec) -> float:
    """Print and return the hours that the whole run takes at `planned_mfu`."""
    hardware = spec.hardware
    stream = spec.stream
    planned = hardware.planned_device(dry_run=True)
    if planned.accelerator:
        flops = devices.ACCELERATORS[planned.accelerator].flops
    else:
        flops = devices.peak_flops(planned.device, planned.dtype, hardware.ranks)
    hours = workload(spec).flops / (flops * spec.run.planned_mfu) / 3600
    step_hours = hours / stream.steps
    save_every = min(spec.save.every or stream.steps, stream.steps)
    line(
        "time",
        f"about {_duration(hours)} at {spec.run.planned_mfu:.0%} MFU (planned_mfu): "
        f"{3600 * step_hours:,.2f} s a step, and {_duration(step_hours * save_every)} between saves (save.every)",
    )
    return hours


def _duration(hours: float) -> str:
    return f"{hours:,.1f} hours" if hours >= 1 else f"{60 * hours:.1f} minutes"


def _class_name(group: Mapping[str, Any]) -> str:
    return group["_target_"].rpartition(".")[2]


def _describe_model(spec: RunSpec) -> str:
    model = spec.meta_model
    config = spec.config["model"]
    total = sum(parameter.numel() for parameter in model.parameters())
    in_layers = sum(parameter.numel() for parameter in model.layers.parameters())
    words = {"dim": "width", "heads": "attention heads", "ff_dim": "MLP width", "rope_theta": "RoPE base"}
    sizes = ", ".join(f"{word} {float(config[key]):,.0f}" for key, word in words.items() if config.get(key))
    lines = [f"{total:,} parameters, {in_layers:,} of them in {len(model.layers)} layers", sizes]
    if spec.adapter:
        trained = sum(parameter.numel() for parameter in stored_parameters(model).values())
        lines.append(f"LoRA of rank {spec.adapter.rank} trains {trained:,} of them, and the rest are frozen")
    return "\n".join(filter(None, lines))


def _describe_training(spec: RunSpec) -> str:
    stream = spec.stream
    batch_size, seq_len = stream.shape(1)
    return (
        f"{_class_name(spec.config['objective'])}: {stream.steps:,} steps, batch size {batch_size:,}, "
        f"sequence length {seq_len:,}; {stream.tokens(stream.steps):,} tokens in all\n{stream.describe()}"
    )


def _describe_task(task: Mapping[str, Any]) -> str:
    loss = task.get("loss")
    if not isinstance(loss, Mapping):
        return _class_name(task)
    return f"{_class_name(task)}, with the loss {_class_name(loss)}"


def _describe_optimizer(config: Mapping[str, Any]) -> str:
    parts = [_class_name(config["optimizer"])]
    if "lr" in config["optimizer"]:
        parts.append(f"learning rate {float(config['optimizer']['lr']):g}")
    if "warmup_steps" in config["lr_schedule"]:
        parts.append(counted(int(config["lr_schedule"]["warmup_steps"]), "warm-up step"))
    return ", ".join([*parts, f"{_class_name(config['lr_schedule'])} schedule"])


def _describe_schedule(spec: RunSpec, steps: int, start: Start) -> str:
    """Give the learning rate along the steps that are left, after the one at which the checkpoint stopped."""
    peak = float(spec.config["optimizer"]["lr"])
    done = start.done_steps
    rates = {step: peak * spec.lr_schedule(step, steps) for step in (done + 1, steps)}
    top = min(max(getattr(spec.lr_schedule, "warmup_steps", 0), done + 1), steps)
    for step in (top, (top + steps) // 2):
        rates[step] = peak * spec.lr_schedule(step, steps)
    text = "learning rate " + ", ".join(f"{rates[step]:.3g} at step {step:,}" for step in sorted(rates))
    if start.manifest and (old_steps := start.manifest.settings[STEPS]) != steps:
        old_peak = start.manifest.settings.get("optimizer.lr")
        before = (old_peak if isinstance(old_peak, float) else peak) * spec.lr_schedule(done, old_steps)
        text += f"\nthe schedule is laid out anew over {steps:,} steps, in place of {old_steps:,}"
        if 0 < 1.1 * before < rates[done + 1]:
            text += f": the learning rate jumps {rates[done + 1] / before:.1f}-fold, from {before:.3g} at step {done:,}"
    return text


def _describe_uploads(spec: RunSpec, steps: int) -> str:
    """Estimate the repo's size. Muon keeps one number a hidden weight, and AdamW two a weight."""
    save = spec.save
    is_muon = "Muon" in spec.config["optimizer"]["_target_"]
    model = checkpoint = 0
    specs = spec.meta_model.specs()
    for parameter in map(specs.__getitem__, stored_parameters(spec.meta_model)):
        size = 4 * math.prod(parameter.shape)
        moments = 1 if is_muon and parameter.role is Role.HIDDEN else 2
        model += size
        checkpoint += size * (1 + moments + bool(spec.trainer.ema_decay))
    saves = math.ceil(steps / (save.every or steps))
    if save.best:
        saves += (steps - 1) // (spec.trainer.eval_every or steps)
    held = min(saves, save.keep + save.best + 1)  # a new one arrives before an old one is freed
    total = model + held * checkpoint
    text = (
        f"checkpoints and the final model go to {spec.hub.repo_id}, which holds up to {decimal(total)} in total: "
        f"{held} × {decimal(checkpoint)} and {decimal(model)}"
    )
    if spec.hub.private and total > FREE_QUOTA:
        text += f"\nthat is over a free account's private quota of {decimal(FREE_QUOTA)}; save.keep lowers it"
    return text


def show(spec: RunSpec, plan: ExecutionPlan, device: str, start: Start | None = None) -> None:
    stream = spec.stream
    line("model", _describe_model(spec))
    line("data", spec.corpus.describe())
    line("training", _describe_training(spec))
    line("task", _describe_task(spec.config["task"]))
    line("optimizer", _describe_optimizer(spec.config))
    if start and start.done_steps < stream.steps and "lr" in spec.config["optimizer"]:
        line("schedule", _describe_schedule(spec, stream.steps, start))
    show_execution(spec, plan, device)
    for label, chosen in (("trackers", spec.trackers), ("measuring", spec.diagnostics)):
        if chosen:
            line(label, ", ".join(chosen))
    if spec.hub.repo_id:
        line("hub", _describe_uploads(spec, stream.steps))
    if start:
        folder = str(spec.run.run_dir)
        if start.manifest:
            folder += f", continuing from {start.weights}"
        elif start.weights:
            folder += f", with the weights of {start.weights}"
        line("folder", folder)
        if start.new_parameters and not spec.adapter:
            names = textwrap.fill(", ".join(start.new_parameters), 100)
            line(
                "new",
                f"these parameters are not among those weights, and start from their initial values:\n{names}",
            )
        if start.done_steps == stream.steps:
            log.info(
                "This run has reached its last step. Raise trainer.steps to go on, or name a new run_dir."
            )
    for warning in stream.warnings():
        log.warning(warning)
    if getattr(spec.lr_schedule, "warmup_steps", 0) >= stream.steps:
        log.warning(
            f"All {stream.steps} steps are warm-up. Lower lr_schedule.warmup_steps to reach optimizer.lr."
        )


def show_execution(spec: RunSpec, plan: ExecutionPlan, device: str) -> None:
    dims = spec.dims
    batch_size, seq_len = spec.stream.shape(1)
    micro_batches = plan.micro_batches(batch_size, seq_len, dims)
    micro_batch_size = math.ceil(math.ceil(batch_size / dims.readers) / micro_batches)
    mesh = f" ({dims})" if dims.ranks > 1 else ""
    text = (
        f"{dims.ranks} × {device}{mesh}, {spec.hardware.precision_name(plan.dtype)}; "
        f"micro-batch {micro_batch_size}, gradient accumulation {micro_batches}"
    )
    if dims.ranks > dims.readers:
        text += f", on each group of {dims.ranks // dims.readers}"
    line("hardware", text)
    line("kernels", ", ".join(_describe_kernels(plan)))


def _describe_kernels(plan: ExecutionPlan) -> Iterator[str]:
    yield "cut-cross-entropy loss" if plan.cut_loss else "chunked loss"
    if plan.flex:
        yield "flex attention"
    else:
        yield "SDPA attention" if plan.sdpa == "auto" else f"SDPA ({plan.sdpa}) attention"
    if plan.graphed:
        yield "CUDA graphs"
    else:
        yield "compiled" if plan.compiled else "eager"
    recompute = f"every {plan.recompute} layers" if isinstance(plan.recompute, int) else plan.recompute
    yield f"activation checkpointing {recompute}"
    if plan.defer_reduction:
        yield "one reduction a step"
    if plan.async_tensor:
        yield "asynchronous tensor parallel"
    if plan.float8 and plan.float8.all_gather:
        yield "gathers in float8"
