"""`dry_run=true`: the plan of a run on hardware that need not be here, with its memory and its hours."""

import logging

import torch

from mdlm.data import RowStream
from mdlm.parallel import devices, execution, simulation
from mdlm.parallel.devices import GIB
from mdlm.parallel.execution import Execution
from mdlm.parallel.world import World
from mdlm.run import plan, rank
from mdlm.run.setup import Setup

log = logging.getLogger(__name__)

_UNNAMED_GPU = "A100"


def dry_run(setup: Setup) -> float:
    """Returns the hours."""
    hardware, stream = setup.hardware, setup.make_stream()
    device, work = torch.device(hardware.device_type), setup.workload(stream)
    if device.type == "cuda" and (hardware.accelerator or not torch.cuda.is_available()):
        name = hardware.accelerator or _UNNAMED_GPU
        dtype = torch.float32 if hardware.precision in ("fp32", "tf32") else torch.bfloat16
        memory, flops = devices.ACCELERATORS[name].memory, devices.ACCELERATORS[name].flops
    else:
        device = device if device.type != "mps" or torch.backends.mps.is_available() else torch.device("cpu")
        name, dtype = plan.describe_device(device), hardware.dtype(device)
        sharing = hardware.ranks if device.type == "cpu" else 1
        memory, flops = devices.total_memory(device) / sharing, devices.peak_flops(device, dtype) / sharing
    how = execution.fit(hardware, setup.blueprint, work, device.type, dtype, memory)
    plan.show(setup, stream, execution.with_hoped_kernels(how, hardware, work, device.type), name)

    peak = peak_bytes(setup, stream, how)
    plan.line(
        "memory",
        f"{peak / GIB:,.2f} GiB of tensors at the peak on each device, which holds {memory / GIB:,.1f} GiB",
    )
    hours = work.flops / (flops * setup.run.planned_mfu) / 3600
    plan.line("time", f"{hours:,.2f} hours at {setup.run.planned_mfu:.0%} MFU (planned_mfu)")
    if peak > memory:
        log.warning(
            "This does not fit. Lower hardware.micro_batch_size, set hardware.activation_checkpoint=full, "
            "or shard over more devices."
        )
    return hours


def peak_bytes(setup: Setup, stream: RowStream, how: Execution) -> int:
    """Rank 0's step with the fullest pass, eager and with the portable kernels, on fake tensors."""
    real = rank.make_feed(setup, stream, World(torch.device("cpu"), size=setup.hardware.ranks), how)
    # Two passes show all that more would: the second is the first to run beside stored gradients.
    candidates = [real.batches(step, limit=2) for step in dict.fromkeys((1, stream.steps))]
    batches = max(reversed(candidates), key=lambda batches: batches[0].tokens.numel())
    with simulation.simulated(setup.mesh_shape) as run:
        learner = rank.make_learner(setup, stream, run.world, how, initialise=False)
        fakes = [batch.map(run.fake) for batch in batches]
        learner.update(1, fakes[:1])  # gives the optimiser its state
        run.memory.peak = 0
        learner.update(1, fakes)
        return run.memory.peak
