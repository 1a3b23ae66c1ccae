"""This rank's noised micro-batches for each step, made ahead of time on a background thread."""

import dataclasses
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch

from mdlm.batch import Batch
from mdlm.data import RowStream
from mdlm.diffusion import Draw, Objective
from mdlm.parallel.world import World

_STEPS_AHEAD = 2


@dataclass(frozen=True)
class Feed:
    stream: RowStream
    objective: Objective
    seed: int
    mask_id: int
    world: World
    passes: Callable[[int, int], int]  # (rows on a rank, their length) to the number of micro-batches

    def batches(self, step: int, limit: int | None = None) -> list[Batch]:
        """Every rank gets the same number of them, since each pass holds collectives."""
        batch_size, seq_len = self.stream.shape(step)
        passes = self.passes(-(-batch_size // self.world.layout.readers), seq_len)
        mine = self.world.share(batch_size)
        edges = [-(-len(mine) * index // passes) for index in range(passes + 1)]
        return [self._noised(step, mine[edges[i] : edges[i + 1]], batch_size) for i in range(passes)[:limit]]

    def steps(self, steps: range) -> Iterator[tuple[int, list[Batch]]]:
        with ThreadPoolExecutor(1, "feed", initializer=self.world.take_device) as thread:
            ahead = deque(thread.submit(self.batches, step) for step in steps[:_STEPS_AHEAD])
            for step in steps:
                if step + _STEPS_AHEAD in steps:
                    ahead.append(thread.submit(self.batches, step + _STEPS_AHEAD))
                yield step, ahead.popleft().result()

    def _noised(self, step: int, picks: range, batch_size: int) -> Batch:
        rows = self.stream.rows(step, picks or range(1))
        if not picks:  # a pass with nothing to do still runs, on a row that counts for nothing
            rows = dataclasses.replace(rows, maskable=np.zeros_like(rows.maskable))
        batch = self.objective.noise(rows, Draw(self.seed, step, picks or range(1), batch_size), self.mask_id)
        return batch.map(torch.Tensor.pin_memory) if self.world.device.type == "cuda" else batch
