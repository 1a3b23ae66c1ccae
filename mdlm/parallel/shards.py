"""Which entries of a parameter each rank holds. Initial weights, checkpoints and Muon all go by this alone."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from mdlm.models import Denoiser
from mdlm.parallel import layers
from mdlm.parallel.mesh import ParallelDims

Slices = tuple[range, ...]  # a block of a whole tensor, with a range for each dimension


def local(tensor: Tensor) -> Tensor:
    """Return the plain values that this rank holds of a parameter, a gradient or an optimiser's state."""
    tensor = tensor.to_local() if isinstance(tensor, DTensor) else tensor
    return getattr(tensor, "_tensor", tensor)  # torchao's wrapper, for gathering in float8


def index(box: Slices) -> tuple[slice, ...]:
    return tuple(slice(span.start, span.stop) for span in box)


@dataclass(frozen=True)
class LocalShard:
    """Blocks of one whole tensor. `values` has their rows one after the other."""

    values: Tensor
    boxes: Sequence[Slices]

    @staticmethod
    def whole(tensor: Tensor) -> "LocalShard":
        return LocalShard(tensor, [tuple(map(range, tensor.shape))])

    def blocks(self) -> Iterator[tuple[Slices, Tensor]]:
        if len(self.boxes) > 1:
            return zip(self.boxes, self.values.split([len(box[0]) for box in self.boxes]), strict=True)
        return ((box, self.values) for box in self.boxes)


@dataclass(frozen=True)
class ShardSpec:
    """How one parameter is sharded on one layout."""

    dims: ParallelDims
    shape: tuple[int, ...]
    stages: tuple[int, ...]  # two for a tied embedding
    in_layer: bool
    tensor_dim: int | None  # what tensor parallelism cuts. In a layer, None: each of those ranks has a copy.
    parts: tuple[int, ...]  # row counts of what is fused into it. Each part is cut on its own.
    number: int  # spreads the work of writing over the replicas

    def boxes(self, rank: int) -> list[Slices]:
        """Return the slices of the whole parameter that `rank` holds, in the order of its local rows."""
        dims = self.dims
        if dims.stage_of(rank) not in self.stages:
            return []
        ways = dims.tensor if self.in_layer else 1
        shards = dims.shard * dims.spans // ways
        runs = [range(self.shape[0])]
        rest = [range(size) for size in self.shape[1:]]
        if self.tensor_dim == 0:
            runs = [chunk(part, rank % ways, ways) for part in consecutive(self.parts)]
        elif self.tensor_dim == 1:
            rest[0] = chunk(rest[0], rank % ways, ways)
        mine = chunk(range(sum(map(len, runs))), rank // ways % shards, shards)  # FSDP cuts what is left
        places = consecutive([len(run) for run in runs])
        held = (run[within(mine, place)] for run, place in zip(runs, places, strict=True))
        return [(rows, *rest) for rows in held if rows]

    def has_corner(self, rank: int) -> bool:
        """Return whether `rank` holds the first entry, as just one of the ranks that count does."""
        return any(not any(side.start for side in box) for box in self.boxes(rank))

    def counts(self, rank: int) -> bool:
        """Return whether this rank's blocks are the ones to add up and to store, of all their copies."""
        dims = self.dims
        is_copy = self.in_layer and self.tensor_dim is None and rank % dims.tensor > 0
        replica = dims.reader_of(rank) // dims.shard
        return (
            dims.stage_of(rank) == self.stages[0] and replica == self.number % dims.replicate and not is_copy
        )


def shard_specs_of(model: Denoiser, dims: ParallelDims) -> dict[str, ShardSpec]:
    """Return how each parameter will be sharded. The model must still be whole."""
    shard_specs = {}
    last = dims.pipeline - 1
    for number, (name, parameter) in enumerate(model.named_parameters()):
        owner, _, rest = name.partition(".")
        if in_layer := owner == "layers" and dims.is_model_parallel:
            layer = int(rest.partition(".")[0])
            stages = [s for s in range(last + 1) if layer in dims.layers_of(s, len(model.layers))]
        elif parameter is model.head():
            stages = sorted({0, last}) if owner == "embedding" else [last]
        else:
            stages = [last if owner in ("norm", "output") else 0]
        tensor_dim = layers.tensor_dim(name) if in_layer and dims.tensor > 1 else None
        parts = getattr(model.get_submodule(name.rpartition(".")[0]), "parts", parameter.shape[:1])
        shard_specs[name] = ShardSpec(
            dims, tuple(parameter.shape), tuple(stages), in_layer, tensor_dim, parts, number
        )
    return shard_specs


def chunk(whole: range, which: int, count: int) -> range:
    """Return a chunk as `torch.chunk` and FSDP cut it: the last ones may be shorter, or empty."""
    each = -(-len(whole) // count)
    return whole[which * each :][:each]


def consecutive(sizes: Sequence[int]) -> list[range]:
    return [range(*edges) for edges in itertools.pairwise(itertools.accumulate(sizes, initial=0))]


def within(wanted: range, place: range) -> slice:
    """Return the overlap of two ranges, counted from the start of `place`."""
    start, stop = (min(max(edge - place.start, 0), len(place)) for edge in (wanted.start, wanted.stop))
    return slice(start, stop)


def sum_of_squares(tensors: list[Tensor]) -> Tensor:
    if not tensors:
        return torch.zeros(())
    if tensors[0].is_cpu:  # there `norm` adds up in one long float32 chain, and reads low on large tensors
        return torch.stack([torch.dot(tensor.flatten(), tensor.flatten()) for tensor in tensors]).sum()
    return torch.stack(torch._foreach_norm(tensors)).square().sum()
