"""Whole matrices from sharded ones, for Muon: each goes to one owner and back, in two collectives a step."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from mdlm.optim.groups import Block, Transform, WholeMatrices
from mdlm.parallel.model import ParallelModel
from mdlm.parallel.shards import ShardSpec, consecutive, local, within


@dataclass(frozen=True)
class _Matrix:
    """One part of a fused parameter."""

    parameter: int
    shape: tuple[int, int]
    blocks: Sequence[Block]  # of each rank of the stage

    @property
    def cost(self) -> int:
        short, long = sorted(self.shape)
        return short * short * (2 * long + short)


class ShardedMatrices(WholeMatrices):
    """The ranks of one pipeline stage divide its matrices among them."""

    def __init__(self, dtype: torch.dtype, model: ParallelModel) -> None:
        super().__init__(dtype)
        self.shard_specs = {weight: model.shard_specs[name] for name, weight in model.weights.items()}
        self.world = world = model.world
        self.size = world.dims.stage_ranks
        self.group = world.meshes.stage.get_group() if world.meshes and world.meshes.stage else None

    def local(self, tensor: Tensor) -> Tensor:
        return local(tensor)

    def blocks(self, parameter: Tensor, parts: Sequence[int]) -> Sequence[Block]:
        return _blocks(self.shard_specs[parameter], tuple(parts), self.world.rank)

    def total(self, tensor: Tensor) -> Tensor:
        dist.all_reduce(tensor, group=self.group)
        return tensor / self.world.dims.replicate

    def transform(
        self, function: Transform, parameters: list[Tensor], updates: list[Tensor], parts: list[Sequence[int]]
    ) -> list[Tensor]:
        ranks = range(self.size)  # counted within the stage
        me = self.world.rank % self.size
        first = self.world.rank - me
        matrices = []
        for index, (parameter, rows) in enumerate(zip(parameters, parts, strict=True)):
            by_rank = [_blocks(self.shard_specs[parameter], tuple(rows), first + rank) for rank in ranks]
            by_part = zip(rows, zip(*by_rank, strict=True), strict=True)
            matrices += [_Matrix(index, (count, parameter.shape[1]), blocks) for count, blocks in by_part]
        owned = _balance(matrices, self.size)
        # Replicas hold the same values, so an owner collects from its own replica, and answers all of them.
        shards = self.size // self.world.dims.replicate
        replica = range(me - me % shards, me - me % shards + shards)

        def my_blocks(tensors: list[Tensor], owner: int) -> list[Tensor]:
            return [tensors[matrix.parameter][matrix.blocks[me].held] for matrix in owned[owner]]

        def blocks_of(wholes: list[Tensor], rank: int) -> list[Tensor]:
            blocks = (matrix.blocks[rank] for matrix in owned[me])
            return [whole[block.rows, block.columns] for whole, block in zip(wholes, blocks, strict=True)]

        wholes = [updates[0].new_empty(matrix.shape, dtype=self.dtype) for matrix in owned[me]]
        self._exchange(
            send=[my_blocks(updates, rank) if rank in replica else [] for rank in ranks],
            receive=[blocks_of(wholes, rank) if rank in replica else [] for rank in ranks],
        )
        wholes = function(wholes)
        results = [torch.empty_like(update, dtype=self.dtype) for update in updates]
        self._exchange(
            send=[blocks_of(wholes, rank) for rank in ranks],
            receive=[my_blocks(results, rank) for rank in ranks],
        )
        return results

    def _exchange(self, send: list[list[Tensor]], receive: list[list[Tensor]]) -> None:
        """Run one all-to-all: send[r] goes to rank r, and receive[r] is filled from it."""
        send_sizes = [sum(t.numel() for t in group) for group in send]
        receive_sizes = [sum(t.numel() for t in group) for group in receive]
        incoming = torch.empty(sum(receive_sizes), dtype=self.dtype, device=self.world.device)
        outgoing = torch.cat([incoming[:0], *(t.flatten().to(self.dtype) for group in send for t in group)])
        dist.all_to_all_single(incoming, outgoing, receive_sizes, send_sizes, group=self.group)
        targets = [tensor for group in receive for tensor in group]
        for target, values in zip(targets, incoming.split([t.numel() for t in targets]), strict=False):
            target.copy_(values.view(target.shape))


@functools.cache
def _blocks(spec: ShardSpec, parts: tuple[int, ...], rank: int) -> list[Block]:
    """Return the block that a rank holds of each fused part. No part lies in two of its boxes."""
    boxes = spec.boxes(rank)
    width = spec.shape[1] // (spec.dims.tensor if spec.tensor_dim == 1 else 1)
    blocks = [Block(slice(0, 0), slice(0, 0), slice(0, width))] * len(parts)
    for (rows, columns), place in zip(boxes, consecutive([len(box[0]) for box in boxes]), strict=True):
        for number, part in enumerate(consecutive(parts)):
            if held := place[within(part, rows)]:
                blocks[number] = Block(
                    slice(held.start, held.stop), within(rows, part), slice(columns.start, columns.stop)
                )
    return blocks


def _balance(matrices: list[_Matrix], ranks: int) -> list[list[_Matrix]]:
    """Assign the matrices, the costliest first, each to the rank with the least work so far."""
    owned: list[list[_Matrix]] = [[] for _ in range(ranks)]
    work = [0] * ranks
    for matrix in sorted(matrices, key=lambda matrix: -matrix.cost):
        rank = work.index(min(work))
        owned[rank].append(matrix)
        work[rank] += matrix.cost
    return owned


def matrices_for(model: ParallelModel, dtype: torch.dtype) -> WholeMatrices:
    return ShardedMatrices(dtype, model) if model.world.meshes else WholeMatrices(dtype)
