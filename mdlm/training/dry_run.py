"""`dry_run=true`: the plan of a run on hardware that need not be here, with its memory and its hours."""

import importlib.util
from dataclasses import replace
from typing import NamedTuple

import torch
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException

from mdlm.core import outputs
from mdlm.errors import UserError
from mdlm.hub.repo import Repo
from mdlm.loss import cut
from mdlm.models import initialisation
from mdlm.parallel import devices, simulation
from mdlm.parallel.devices import GIB
from mdlm.parallel.plan import ExecutionPlan, make_plan, pipeline_rounds, with_working_kernels
from mdlm.parallel.world import DistContext
from mdlm.training import summary
from mdlm.training.build import build_sampling, build_trainer
from mdlm.training.loader import BatchLoader
from mdlm.training.run_dir import RunDir
from mdlm.training.spec import RunSpec, workload
from mdlm.training.start import Start, find_start

_CPU = torch.device("cpu")


class Peak(NamedTuple):
    bytes: int
    largest: int  # entries of one tensor


def check_and_show(spec: RunSpec) -> None:
    """Refuse what the real run would refuse on this machine, and print its plan."""
    _check_installed(spec)
    start = _check_start(spec)
    show_plan(replace(spec, stream=start.stream), start)


def show_plan(spec: RunSpec, start: Start | None = None) -> float:
    """Print the plan with its peak memory, and return the run's hours."""
    hardware = spec.hardware
    work = workload(spec)
    planned = hardware.planned_device(dry_run=True)
    name = planned.accelerator or summary.describe_device(planned.device)
    if hardware.precision == "float8":
        hardware.float8.check_device(name, planned.has_float8)
    plan = make_plan(hardware, spec.meta_model, work, planned)
    build_sampling(spec, planned.dtype)
    summary.show(spec, plan, name, start)

    peak_bytes = _show_memory(spec, plan.eager(), planned.memory)
    summary.show_downloads(spec.config)
    hours = summary.show_time(spec)
    if peak_bytes > planned.memory:
        raise UserError(
            "This does not fit. Lower hardware.micro_batch_size, set hardware.activation_checkpoint=full or "
            "hardware.mesh.context=auto, or use more devices. docs/scaling.md says how to choose a layout."
        )
    return hours


def _show_memory(spec: RunSpec, plan: ExecutionPlan, memory: float) -> int:
    """Print the simulated peak and return it, or 0 if it cannot be simulated."""
    try:
        peak = peak_memory(spec, plan)
    except (DataDependentOutputException, DynamicOutputShapeException):
        summary.line("memory", "not known, since your loss, task or model reads the values of a tensor")
        return 0
    summary.line(
        "memory",
        f"{peak.bytes / GIB:,.2f} GiB of tensors at the peak on each device, which holds {memory / GIB:,.1f} GiB; "
        f"the largest has {peak.largest:,} entries",
    )
    return peak.bytes


def peak_memory(spec: RunSpec, plan: ExecutionPlan) -> Peak:
    """Simulate the step with the largest micro-batch on fake tensors. Of a pipeline, take the fuller end."""
    first_of_last_stage = spec.dims.ranks - spec.dims.stage_ranks
    return max(_peak_on_rank(rank, spec, plan) for rank in {0, first_of_last_stage})


def _peak_on_rank(rank: int, spec: RunSpec, plan: ExecutionPlan) -> Peak:
    dims = spec.dims
    stream = spec.stream
    stages = spec.dims.pipeline
    # One micro-batch more than there are stages shows all that more would: it runs beside stored gradients.
    loader = BatchLoader(
        stream, spec.objective, spec.run.seed, DistContext(_CPU, rank, dims), plan, stages + 1
    )
    prepared = {step: spec.task.planned_batches(loader, step) for step in (stream.steps, 1)}
    step = max(prepared, key=lambda step: prepared[step][0].tokens.numel())
    batches = prepared[step]
    with simulation.simulated(dims, rank) as run:
        trainer = build_trainer(spec, run.world, plan, initialise=())
        if plan.flex:  # it keeps what attention without a mask does, and has no backward pass on a CPU
            trainer.state.model.scorer.make_mask = lambda *_: None
        trainer.update(1, batches[:stages])  # gives the optimiser its state
        run.memory.peak = 0
        trainer.update(1, batches)
        if spec.task.generates:
            trainer.state.model.unsharded()
    if stages == 1:
        return Peak(run.memory.peak, run.memory.largest)

    # A pipeline's schedule keeps two float32 buffers for each micro-batch of a round, also those not simulated.
    micro_batches = plan.micro_batches(*stream.shape(step), dims)
    not_simulated = max(micro_batches // pipeline_rounds(micro_batches, stages) - len(batches), 0)
    buffer = 4 * spec.meta_model.head().shape[1] * batches[0].tokens.numel() // dims.spans
    return Peak(run.memory.peak + 2 * not_simulated * buffer, run.memory.largest)


def _check_installed(spec: RunSpec) -> None:
    """Refuse missing packages and kernels, as far as that can be told without the run's devices."""
    hardware = spec.hardware
    needs = {
        "precision=float8": (hardware.precision == "float8", "torchao", "float8"),
        "loss=cut": (hardware.loss == "cut", "cut_cross_entropy", "cuda"),
        "sdpa=flash4": (hardware.sdpa == "flash4", "flash_attn", "flash4"),
    }
    for setting, (is_set, package, extra) in needs.items():
        if is_set and importlib.util.find_spec(package) is None:
            raise UserError(
                f"hardware.{setting} needs {package}. In the checkout, run: pip install '.[{extra}]'"
            )
    if hardware.loss == "cut" and hardware.device_type == "cuda" and not cut.has_exact_kernel():
        raise UserError(f"hardware.loss=cut needs a version whose gradients are exact. Run: {cut.INSTALL}")
    hardware.mesh.check_available()
    if hardware.device_type == "cpu":
        plan = make_plan(hardware, spec.meta_model, workload(spec), hardware.planned_device(dry_run=True))
        plan = replace(plan, compiled=hardware.compile is True)  # `auto` refuses nothing
        with_working_kernels(plan, hardware, DistContext(_CPU), spec.meta_model)


def _check_start(spec: RunSpec) -> Start:
    """Return where the run would start. Folders, checkpoints and repos that it would refuse are refused."""
    run_dir = RunDir.of(spec.config)
    outputs.writable_folder(spec.config["run_dir"], "run_dir")
    if spec.save.dir:
        outputs.writable_folder(spec.save.dir, "save.dir")
    repo = Repo(spec.hub) if spec.hub.repo_id else None
    dtype = spec.hardware.planned_device(dry_run=True).dtype
    start = find_start(spec, run_dir, DistContext(_CPU), dtype, repo)
    if (start.new_parameters and not spec.adapter) or not (start.weights or spec.init_checkpoint):
        initialisation.check_memory(spec.meta_model, devices.total_memory(_CPU))
    return start
