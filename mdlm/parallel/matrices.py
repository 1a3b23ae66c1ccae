"""Whole matrices from sharded ones, for Muon: each goes to one owner and back, in two collectives a step."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from mdlm.optim.groups import Transform, WholeMatrices
from mdlm.parallel import sharding
from mdlm.parallel.world import World


@dataclass(frozen=True)
class _Matrix:
    """One part of a fused parameter."""

    parameter: int
    parameter_rows: int
    rows: range
    columns: int

    @property
    def cost(self) -> int:
        short, long = sorted((len(self.rows), self.columns))
        return short * short * (2 * long + short)

    def held(self, rank: int, shards: int) -> range:
        """Which rows of the rank's shard belong to this matrix."""
        shard = sharding.held_rows(self.parameter_rows, rank, shards)
        return range(len(shard))[max(self.rows.start - shard.start, 0) : max(self.rows.stop - shard.start, 0)]


class ShardedMatrices(WholeMatrices):
    def __init__(self, dtype: torch.dtype, world: World) -> None:
        super().__init__(dtype)
        self.world, self.shards = world, world.size // world.replicas

    def local(self, tensor: Tensor) -> Tensor:
        return sharding.local(tensor)

    def held(self, parameter: Tensor) -> range:
        return sharding.held_rows(len(parameter), self.world.rank, self.shards)

    def total(self, tensor: Tensor) -> Tensor:
        return self.world.sum(tensor) / self.world.replicas

    def transform(
        self, function: Transform, parameters: list[Tensor], updates: list[Tensor], parts: list[Sequence[int]]
    ) -> list[Tensor]:
        me, ranks, shards = self.world.rank, range(self.world.size), self.shards
        matrices = [
            _Matrix(index, len(parameter), range(start, stop), parameter.shape[1])
            for index, parameter in enumerate(parameters)
            for start, stop in itertools.pairwise(itertools.accumulate(parts[index], initial=0))
        ]
        owned = _balance(matrices, len(ranks))
        # Replicas hold the same values, so an owner collects from its own replica, and answers all of them.
        replica = range(me - me % shards, me - me % shards + shards)

        def my_rows(tensors: list[Tensor], matrix: _Matrix) -> Tensor:
            rows = matrix.held(me, shards)
            return tensors[matrix.parameter][rows.start : rows.stop]

        wholes = [updates[0].new_empty(len(m.rows), m.columns, dtype=self.dtype) for m in owned[me]]
        cuts = [[len(matrix.held(rank, shards)) for rank in replica] for matrix in owned[me]]

        def rows_of(tensors: list[Tensor], rank: int) -> list[Tensor]:
            return [tensor.split(cut)[rank % shards] for tensor, cut in zip(tensors, cuts, strict=True)]

        self._exchange(
            send=[[my_rows(updates, m) for m in owned[rank]] if rank in replica else [] for rank in ranks],
            receive=[rows_of(wholes, rank) if rank in replica else [] for rank in ranks],
        )
        wholes = function(wholes)
        results = [torch.empty_like(update, dtype=self.dtype) for update in updates]
        self._exchange(
            send=[rows_of(wholes, rank) for rank in ranks],
            receive=[[my_rows(results, matrix) for matrix in owned[rank]] for rank in ranks],
        )
        return results

    def _exchange(self, send: list[list[Tensor]], receive: list[list[Tensor]]) -> None:
        """One all-to-all: send[r] goes to rank r, and receive[r] is filled from it."""
        send_sizes, receive_sizes = (
            [sum(t.numel() for t in group) for group in side] for side in (send, receive)
        )
        incoming = torch.empty(sum(receive_sizes), dtype=self.dtype, device=self.world.device)
        outgoing = torch.cat([incoming[:0], *(t.flatten().to(self.dtype) for group in send for t in group)])
        dist.all_to_all_single(incoming, outgoing, receive_sizes, send_sizes)
        targets = [tensor for group in receive for tensor in group]
        for target, values in zip(targets, incoming.split([t.numel() for t in targets]), strict=False):
            target.copy_(values.view(target.shape))


def _balance(matrices: list[_Matrix], ranks: int) -> list[list[_Matrix]]:
    """Deal the matrices out, dearest first, each to the rank with the least work so far."""
    owned: list[list[_Matrix]] = [[] for _ in range(ranks)]
    work = [0] * ranks
    for matrix in sorted(matrices, key=lambda matrix: -matrix.cost):
        rank = work.index(min(work))
        owned[rank].append(matrix)
        work[rank] += matrix.cost
    return owned


def matrices_for(world: World, dtype: torch.dtype) -> WholeMatrices:
    return ShardedMatrices(dtype, world) if world.mesh else WholeMatrices(dtype)
