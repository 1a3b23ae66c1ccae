"""`hardware.mesh`: the layout that is asked for, and who makes its communicators."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from mdlm.errors import Count, UserError


@dataclass(frozen=True)
class ParallelDims:
    """The size of each axis. Ranks count up through the last one first, so those that talk the most share a node."""

    pipeline: int = 1
    replicate: int = 1
    shard: int = 1
    context: int = 1
    tensor: int = 1

    def __str__(self) -> str:
        return " × ".join(f"{axis} {size}" for axis, size in asdict(self).items() if size > 1)

    @property
    def ranks(self) -> int:
        return self.pipeline * self.stage_ranks

    @property
    def stage_ranks(self) -> int:
        return self.readers * self.spans

    @property
    def readers(self) -> int:
        """The data-parallel degree: how many groups of ranks a global batch is divided among."""
        return self.replicate * self.shard

    @property
    def spans(self) -> int:
        """The number of pieces that a sequence is cut into between layers."""
        return self.context * self.tensor

    @property
    def is_model_parallel(self) -> bool:
        """Whether a forward pass takes several ranks."""
        return self.ranks > self.readers

    def stage_of(self, rank: int) -> int:
        return rank // self.stage_ranks

    def reader_of(self, rank: int) -> int:
        return rank // self.spans % self.readers

    def leads(self, rank: int) -> bool:
        """Return whether `rank` is the first of those that work on the same sequences."""
        return self.stage_of(rank) == 0 and rank % self.spans == 0

    def layers_of(self, stage: int, layers: int) -> range:
        """Return the indices of a stage's layers. The first stages take the remainder, since the last has the head."""
        return range(-(-layers * stage // self.pipeline), -(-layers * (stage + 1) // self.pipeline))


@dataclass(frozen=True)
class Meshes:
    """This rank's view of the others. An axis that the layout does not use is None."""

    layers: DeviceMesh  # ([replicate,] shard): FSDP's, for the layers. Context ranks count as shards.
    ends: DeviceMesh  # the same for the embedding and the head. Tensor ranks count as shards too.
    tensor: DeviceMesh | None = None
    context: DeviceMesh | None = None
    pipeline: DeviceMesh | None = None
    stage: DeviceMesh | None = None  # all ranks of this pipeline stage


@dataclass(frozen=True)
class Mesh:
    """Communicators from torch.distributed: NCCL on CUDA, and otherwise gloo."""

    replicate: Count = 1
    shard: Count | Literal[-1] = -1
    tensor: Count = 1
    context: Count | Literal["auto"] = 1
    pipeline: Count = 1

    def candidate_dims(self, ranks: int) -> list[ParallelDims]:
        """Return the layout, or under `context=auto` all that use every rank, the least split first."""
        contexts = range(1, ranks + 1) if self.context == "auto" else [self.context]
        candidates = []
        for context in contexts:
            left = ranks // (self.pipeline * self.replicate * context * self.tensor)
            shard = left if self.shard == -1 else self.shard
            candidates.append(ParallelDims(self.pipeline, self.replicate, shard, context, self.tensor))
        if fitting := [dims for dims in candidates if dims.ranks == ranks]:
            return fitting
        axes = " × ".join(f"{axis}={getattr(self, axis)}" for axis in vars(ParallelDims()))
        raise UserError(
            f"hardware.mesh has {axes}, which does not make the {ranks} processes of this run. "
            "Change them, or hardware.processes."
        )

    def check_available(self) -> None:
        """Before any work, raise a `UserError` if `connected` could not work here."""

    @contextmanager
    def connected(self, device: torch.device, dims: ParallelDims) -> Iterator[Meshes]:
        """Make the device meshes. Every rank calls this, after joining torch.distributed's default group."""
        from torch.distributed.tensor.debug import _clear_sharding_prop_cache  # slow to import

        def grid(**sizes: int) -> DeviceMesh:
            sizes = {"pipeline": dims.pipeline, "replicate": dims.replicate, **sizes}
            used = {axis: size for axis, size in sizes.items() if size > 1 or axis == "shard"}
            return init_device_mesh(device.type, tuple(used.values()), mesh_dim_names=tuple(used))

        def subgroups(size: int, stride: int) -> DeviceMesh:
            groups = torch.arange(dims.ranks).view(-1, size, stride).mT.reshape(-1, size).tolist()
            return DeviceMesh.from_group(dist.new_subgroups_by_enumeration(groups)[0], device.type)

        _clear_sharding_prop_cache()  # DTensor would take an earlier run's equal mesh, and its groups, for this one
        fsdp = _fsdp_axes(dims)
        whole = grid(shard=dims.shard * dims.context, tensor=dims.tensor)
        yield Meshes(
            layers=whole[fsdp],
            ends=(grid(shard=dims.shard * dims.spans) if dims.tensor > 1 else whole)[fsdp],
            tensor=whole["tensor"] if dims.tensor > 1 else None,
            context=subgroups(dims.context, stride=dims.tensor) if dims.context > 1 else None,
            pipeline=whole["pipeline"] if dims.pipeline > 1 else None,
            stage=subgroups(dims.stage_ranks, stride=1) if dims.pipeline > 1 else None,
        )


@dataclass(frozen=True)
class TorchCommsMesh(Mesh):
    """Communicators from torchcomms (github.com/meta-pytorch/torchcomms), for FSDP and HSDP."""

    backend: str | None = None  # such as ncclx; None: nccl on CUDA, and otherwise gloo

    def __post_init__(self) -> None:
        # Each mesh that it makes takes the default group's place, so there can be only one.
        if (self.tensor, self.context, self.pipeline) != (1, 1, 1):
            raise UserError(
                "The torchcomms mesh can only replicate and shard. "
                "Drop hardware.mesh._target_, or leave hardware.mesh.tensor, context and pipeline at 1."
            )

    def check_available(self) -> None:
        _torchcomms()

    @contextmanager
    def connected(self, device: torch.device, dims: ParallelDims) -> Iterator[Meshes]:
        torchcomms = _torchcomms()
        default = dist.group.WORLD
        backend = self.backend or ("nccl" if device.type == "cuda" else "gloo")
        assert default is not None
        # Without a store, it would serve one of its own on the same port.
        store = dist.PrefixStore("torchcomms", default.get_group_store())
        everyone = torchcomms.new_comm(
            backend, device, name="everyone", store=store, hints={"persistent_store": "true"}
        )
        ranks = torch.arange(dims.ranks).view(dims.replicate, dims.shard)
        replica, shard = divmod(everyone.get_rank(), dims.shard)
        members = {"replicate": ranks[:, shard].tolist(), "shard": ranks[replica].tolist()}
        axes = _fsdp_axes(dims)
        comms = tuple(everyone.split(members[axis], axis) for axis in axes)
        mesh = torchcomms.device_mesh.init_device_mesh(comms, axes, _global_comm=everyone)
        dist.GroupMember.WORLD = default  # Muon's exchange and the metrics stay on torch's own group
        yield Meshes(layers=mesh, ends=mesh)
        for comm in (*comms, everyone):
            comm.finalize()


def _fsdp_axes(dims: ParallelDims) -> tuple[str, ...]:
    return ("replicate", "shard") if dims.replicate > 1 else ("shard",)


def _torchcomms() -> Any:
    try:
        importlib.import_module("torchcomms.device_mesh")
    except ImportError as error:
        raise UserError(
            f"hardware.mesh._target_ asks for torchcomms, which cannot be imported ({error}). Install a real build "
            "from github.com/meta-pytorch/torchcomms (its 0.0.1 is an empty placeholder), or drop that key."
        ) from None
    return importlib.import_module("torchcomms")
