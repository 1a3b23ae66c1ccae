"""`dry_run=true`: the plan of a run on hardware that need not be here, with its memory and its hours."""

import dataclasses
import logging
from typing import NamedTuple

import torch

from mdlm.data import RowStream
from mdlm.parallel import devices, execution, simulation
from mdlm.parallel.devices import GIB
from mdlm.parallel.execution import Execution
from mdlm.parallel.world import World
from mdlm.run import plan, rank
from mdlm.run.setup import Setup

log = logging.getLogger(__name__)


class Peak(NamedTuple):
    bytes: int
    largest: int  # entries of one tensor


def dry_run(setup: Setup) -> float:
    """Returns the hours."""
    hardware, stream = setup.hardware, setup.make_stream()
    planned, work = hardware.planned_device(dry_run=True), setup.workload(stream)
    device, dtype, memory = planned.device, planned.dtype, planned.memory
    if name := planned.accelerator:
        flops = devices.ACCELERATORS[name].flops
    else:
        name, sharing = plan.describe_device(device), hardware.ranks if device.type == "cpu" else 1
        flops = devices.peak_flops(device, dtype) / sharing
    if hardware.precision == "float8":
        hardware.float8.check_device(name, planned.has_float8)
    how = execution.fit(hardware, setup.blueprint, work, device.type, dtype, memory)
    hoped = execution.with_hoped_kernels(how, hardware, work, device.type)
    plan.show(setup, stream, hoped, name)

    most = peak(setup, stream, dataclasses.replace(how, flex=hoped.flex))
    plan.line(
        "memory",
        f"{most.bytes / GIB:,.2f} GiB of tensors at the peak on each device, which holds {memory / GIB:,.1f} GiB; "
        f"the largest has {most.largest:,} entries",
    )
    hours = work.flops / (flops * setup.run.planned_mfu) / 3600
    step, every = hours / stream.steps, min(setup.save.every or stream.steps, stream.steps)
    plan.line(
        "time",
        f"{hours:,.2f} hours at {setup.run.planned_mfu:.0%} MFU (planned_mfu): {3600 * step:,.2f} s a step, "
        f"and {step * every:,.2f} hours between saves (save.every)",
    )
    if most.bytes > memory:
        log.warning(
            "This does not fit. Lower hardware.micro_batch_size, set hardware.activation_checkpoint=full or "
            "hardware.mesh.context=auto, or use more devices. docs/scaling.md says how to choose a layout."
        )
    return hours


def peak(setup: Setup, stream: RowStream, how: Execution) -> Peak:
    """Of the step with the fullest pass, eager and on fake tensors. Of a pipeline, the fuller of its two ends."""
    layout = setup.layout
    last_stage = layout.ranks - layout.stage_ranks
    return max(_peak_on(first, setup, stream, how) for first in {0, last_stage})


def _peak_on(number: int, setup: Setup, stream: RowStream, how: Execution) -> Peak:
    layout, stages = setup.layout, setup.layout.pipeline
    feed = rank.make_feed(setup, stream, World(torch.device("cpu"), number, layout), how)
    # One pass more than there are stages shows all that more would: it runs beside stored gradients.
    steps = {step: feed.batches(step, limit=stages + 1) for step in (stream.steps, 1)}
    step, batches = max(steps.items(), key=lambda pair: pair[1][0].tokens.numel())
    with simulation.simulated(layout, number) as run:
        learner = rank.make_learner(setup, stream, run.world, how, initialise=False)
        if how.flex:  # it keeps what attention without a mask does, and has no backward pass on a CPU
            learner.replica.scorer.make_mask = lambda *_: None
        learner.update(1, batches[:stages])  # gives the optimiser its state
        run.memory.peak = 0
        learner.update(1, batches)
    batch_size, seq_len = stream.shape(step)
    passes = how.passes(-(-batch_size // layout.readers), seq_len)
    unseen = passes // execution.pipeline_rounds(passes, stages) - len(batches) if stages > 1 else 0
    buffer = 4 * setup.blueprint.head().shape[1] * batches[0].tokens.numel() // layout.spans
    return Peak(run.memory.peak + 2 * max(unseen, 0) * buffer, run.memory.largest)
