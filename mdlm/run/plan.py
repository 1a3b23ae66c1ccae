"""The few lines that say what a run is about to do."""

import logging
import textwrap

import torch

from mdlm.data import RowStream
from mdlm.parallel.execution import Execution
from mdlm.run.setup import Setup
from mdlm.run.start import Start

log = logging.getLogger(__name__)


def line(label: str, text: str) -> None:
    log.info(f"{label:10}{textwrap.indent(text, ' ' * 10).lstrip()}")


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"cpu ({torch.get_num_threads()} threads)" if device.type == "cpu" else device.type


def show(setup: Setup, stream: RowStream, how: Execution, device: str, start: Start | None = None) -> None:
    model = setup.blueprint
    total, in_layers = (sum(p.numel() for p in module.parameters()) for module in (model, model.layers))
    parts = (setup.config[group]["_target_"].rpartition(".")[2] for group in ("objective", "optimizer"))
    line(
        "model",
        f"{total:,} parameters, {in_layers:,} of them in {len(model.layers)} layers; {', '.join(parts)}",
    )
    line("data", setup.corpus.describe())
    shapes = ", then ".join(f"{rows:,} × {length:,}" for rows, length in stream.shapes()[:3])
    shapes += " ..." if len(stream.shapes()) > 3 else ""
    schedule = stream.describe()
    line(
        "training",
        f"{stream.steps:,} steps of {shapes}: {stream.tokens(stream.steps):,} tokens"
        + ("\n" if "\n" in schedule else ", ")
        + schedule,
    )
    show_execution(setup, stream, how, device)
    for label, chosen in (("trackers", setup.trackers), ("measuring", setup.diagnostics)):
        if chosen:
            line(label, ", ".join(chosen))
    if setup.hub.repo_id:
        line("hub", f"checkpoints and the final model go to {setup.hub.repo_id}")
    if start:
        origin = (
            f", continuing from {start.weights}"
            if start.whole_state
            else f", with the weights of {start.weights}"
        )
        line("folder", f"{setup.run.run_dir}{origin if start.weights else ''}")
        if start.done_steps == stream.steps:
            log.info(
                "This run has reached its last step. Raise trainer.steps to go on, or name a new run_dir."
            )
    for warning in stream.warnings():
        log.warning(warning)
    if getattr(setup.lr_schedule, "warmup_steps", 0) >= stream.steps:
        log.warning(
            f"All {stream.steps} steps are warm-up. Lower lr_schedule.warmup_steps to reach optimizer.lr."
        )


def show_execution(setup: Setup, stream: RowStream, how: Execution, device: str) -> None:
    ranks, group = setup.layout.ranks, setup.layout.ranks // setup.layout.readers
    mesh = f" ({setup.layout})" if ranks > 1 else ""
    batch_size, seq_len = stream.shape(1)
    rows = -(-batch_size // setup.layout.readers)
    passes = how.passes(rows, seq_len)
    line(
        "hardware",
        f"{ranks} × {device}{mesh}, {setup.hardware.precision_name(how.dtype)}; "
        f"{passes} × {-(-rows // passes)} rows a step on each{f' group of {group}' * (group > 1)}",
    )
    recompute = f"every {how.recompute} layers" if isinstance(how.recompute, int) else how.recompute
    attention = "flex" if how.flex else "SDPA" if how.sdpa == "auto" else f"SDPA ({how.sdpa})"
    layers = "CUDA graphs" if how.graphed else "compiled" if how.compiled else "eager"
    line(
        "kernels",
        f"{'cut-cross-entropy' if how.cut_loss else 'chunked'} loss, {attention} attention, "
        f"{layers}, activation checkpointing {recompute}"
        + ", one reduction a step" * how.defer_reduction
        + ", asynchronous tensor parallel" * how.async_tensor
        + ", gathers in float8" * bool(how.float8 and how.float8.all_gather),
    )
