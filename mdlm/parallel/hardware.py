"""The `hardware` group: where and how fast a run goes. Precision aside, never what it learns."""

from dataclasses import dataclass, field
from typing import Literal

import torch

from mdlm.errors import Count, Positive, UserError, did_you_mean
from mdlm.parallel import cluster, devices
from mdlm.parallel.float8 import Float8
from mdlm.parallel.mesh import Mesh, ParallelDims

Auto = Literal["auto"]
_UNNAMED_GPU = "A100"
_IDLE_PROCESS_BYTES = 0.4 * devices.GIB


@dataclass(frozen=True)
class PlannedDevice:
    device: torch.device
    dtype: torch.dtype
    memory: float  # bytes for one rank
    accelerator: str | None = None  # if it is taken from a data sheet

    @property
    def type(self) -> str:
        return self.device.type

    @property
    def has_float8(self) -> bool:
        if self.accelerator:
            return devices.ACCELERATORS[self.accelerator].float8
        return devices.has_float8(self.device)


@dataclass(frozen=True)
class Hardware:
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    processes: Count | Auto = "auto"
    nodes: Count = 1
    mesh: Mesh = field(default_factory=Mesh)
    precision: Literal["auto", "fp32", "tf32", "bf16", "float8"] = "auto"
    compile: bool | Auto = "auto"
    micro_batch_size: Count | Auto = "auto"
    activation_checkpoint: Literal["auto", "none", "full", "ops"] | Count = "auto"
    loss: Literal["auto", "cut", "chunked"] = "auto"
    attention: Literal["auto", "flex", "sdpa"] = "auto"
    deterministic: bool = False
    accelerator: str | None = None
    sdpa: Literal["auto", "flash", "flash4", "cudnn", "efficient", "math"] = "auto"
    cuda_graphs: bool | Auto = "auto"
    defer_reduction: bool | Auto = "auto"
    async_tensor: bool = False
    float8: Float8 = field(default_factory=Float8)
    timeout: Positive = 600

    def __post_init__(self) -> None:
        if self.precision == "tf32" and self.device_type != "cuda":
            raise UserError("hardware.precision=tf32 needs a CUDA GPU. Use hardware.precision=fp32.")
        recomputes = self.activation_checkpoint not in ("auto", "none")
        if self.cuda_graphs is True and (recomputes or not self.allows_graphs):
            raise UserError(
                "hardware.cuda_graphs=true needs one CUDA GPU, compiled layers and no activation checkpointing. "
                "Change those, or use hardware.cuda_graphs=auto."
            )
        if self.cuda_graphs is True and self.attention == "flex":
            raise UserError(
                "With hardware.attention=flex, hardware.cuda_graphs=true would record its graphs again at every step. "
                "Drop one of them."
            )
        if self.async_tensor and (
            self.device_type != "cuda" or self.mesh.tensor == 1 or self.compile is False
        ):
            raise UserError(
                "hardware.async_tensor=true needs CUDA GPUs, compiled layers and hardware.mesh.tensor above 1. "
                "Change those, or drop it."
            )
        if self.float8 != Float8() and self.precision != "float8":
            raise UserError(
                "The hardware.float8 keys do nothing at this precision. Add hardware.precision=float8."
            )
        if self.accelerator and self.accelerator not in devices.ACCELERATORS:
            hint = did_you_mean(self.accelerator, devices.ACCELERATORS)
            raise UserError(f"hardware.accelerator={self.accelerator} is not known. {hint}")

    @property
    def device_type(self) -> str:
        if self.device != "auto":
            return self.device
        if torch.cuda.is_available():
            return "cuda"
        return "mps" if torch.backends.mps.is_available() and self.processes in (1, "auto") else "cpu"

    @property
    def per_node(self) -> int:
        if self.processes != "auto":
            return self.processes
        return max(1, torch.cuda.device_count()) if self.device_type == "cuda" else 1

    @property
    def ranks(self) -> int:
        place = cluster.place(self.nodes)
        if place and self.processes == "auto":
            return place.size
        return self.per_node * self.nodes

    @property
    def candidate_dims(self) -> list[ParallelDims]:
        return self.mesh.candidate_dims(self.ranks)

    @property
    def allows_graphs(self) -> bool:
        """Whether CUDA graphs can work. They replay fixed addresses, and FSDP gathers weights to new ones."""
        return self.device_type == "cuda" and self.ranks == 1 and self.compile is not False

    def dtype(self, device: torch.device) -> torch.dtype:
        """Return the dtype of matrix products. Weights, gradients and optimiser state are always float32."""
        slow = self.precision == "auto" and not devices.has_native_bf16(device)
        return torch.float32 if slow or self.precision in ("fp32", "tf32") else torch.bfloat16

    def precision_name(self, dtype: torch.dtype) -> str:
        """Return `precision` with `auto` resolved."""
        if self.precision != "auto":
            return self.precision
        return "bf16" if dtype == torch.bfloat16 else "fp32"

    def planned_device(self, dry_run: bool) -> PlannedDevice:
        """Return the device that is here. A dry run takes the one that `accelerator` names, if that is another."""
        device = torch.device(self.device_type)
        is_here = torch.cuda.is_available() and (
            not dry_run or (self.accelerator or "") in torch.cuda.get_device_name()
        )
        if device.type == "cuda" and not is_here:
            name = self.accelerator or _UNNAMED_GPU
            dtype = torch.float32 if self.precision in ("fp32", "tf32") else torch.bfloat16
            return PlannedDevice(device, dtype, devices.ACCELERATORS[name].memory, name)
        if device.type == "mps" and not torch.backends.mps.is_available():
            device = torch.device("cpu")
        sharing = self.ranks if device.type == "cpu" else 1
        return PlannedDevice(device, self.dtype(device), devices.total_memory(device) / sharing)

    def check_available(self) -> None:
        """Refuse a layout that this machine, or the launcher that started this process, does not offer."""
        place = cluster.place(self.nodes)
        rehearse = "Choose another preset, rehearse this layout with hardware.device=cpu, or plan it with dry_run=true."
        if place and place.size != self.ranks:
            raise UserError(
                f"The launcher started {place.size} processes, but hardware.processes={self.processes} × "
                f"hardware.nodes={self.nodes} makes {self.ranks}. Make them agree, or set hardware.processes=auto."
            )
        if self.device_type == "mps" and (not torch.backends.mps.is_available() or self.ranks > 1):
            raise UserError(f"hardware.device=mps needs an Apple GPU and takes one process. {rehearse}")
        if self.device_type == "cuda":
            needed = place.gpu + 1 if place else self.per_node
            found = torch.cuda.device_count()
            if needed > found:
                raise UserError(
                    f"This run needs {needed} CUDA GPU(s) here, and torch sees {found}. {rehearse}"
                )
        self.mesh.check_available()
        if self.precision == "float8":
            self.float8.check_available(torch.device(self.device_type))
        if place or cluster.node_rank(self.nodes) is not None:
            return
        if self.nodes > 1 and self.device_type != "cpu":
            raise UserError(
                f"hardware.nodes={self.nodes} needs this command started on every node, by torchrun or srun. "
                "See docs/scaling.md."
            )
        memory = devices.total_memory(torch.device("cpu"))
        if self.device_type == "cpu" and self.ranks * _IDLE_PROCESS_BYTES > memory:
            raise UserError(
                f"{self.ranks} processes do not fit in this machine's memory. "
                "Lower hardware.nodes or hardware.processes, or plan the run with dry_run=true."
            )
