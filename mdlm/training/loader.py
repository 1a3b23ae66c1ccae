"""This rank's noised micro-batches for each step, made ahead of time on a background thread."""

import dataclasses
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch

from mdlm.batch import Batch
from mdlm.data import SequenceStream
from mdlm.diffusion import Draw, Objective
from mdlm.parallel.plan import ExecutionPlan
from mdlm.parallel.world import DistContext


@dataclass(frozen=True)
class BatchLoader:
    stream: SequenceStream
    objective: Objective
    seed: int
    world: DistContext
    plan: ExecutionPlan
    max_micro_batches: int | None = None  # a dry run needs only the first few

    @property
    def mask_id(self) -> int:
        return self.stream.corpus.vocabulary.mask_id

    def batches(self, step: int) -> list[Batch]:
        """Every rank gets the same number of micro-batches, since each forward pass holds collectives."""
        batch_size, seq_len = self.stream.shape(step)
        count = self.plan.micro_batches(batch_size, seq_len, self.world.dims)
        indices = self.world.local_indices(batch_size)
        edges = [-(-len(indices) * number // count) for number in range(count + 1)]
        parts = [indices[edges[number] : edges[number + 1]] for number in range(count)]
        return [self._noised(step, part, batch_size) for part in parts[: self.max_micro_batches]]

    def _noised(self, step: int, indices: range, batch_size: int) -> Batch:
        is_filler = not indices  # an empty micro-batch still runs, on a sequence that counts for nothing
        if is_filler:
            indices = range(1)
        rows = self.stream.rows(step, indices)
        if is_filler:
            rows = dataclasses.replace(rows, loss_mask=np.zeros_like(rows.loss_mask))
        batch = self.objective.noise(rows, Draw(self.seed, step, indices, batch_size), self.mask_id)
        return batch.map(torch.Tensor.pin_memory) if self.world.device.type == "cuda" else batch


def prefetched(
    prepare: Callable[[int], list[Batch]], steps: range, ahead: int, world: DistContext
) -> Iterator[tuple[int, list[Batch]]]:
    """Yield each step with its micro-batches, while those of the next `ahead` steps are being prepared."""
    if not ahead:
        yield from ((step, prepare(step)) for step in steps)
        return
    with ThreadPoolExecutor(1, "loader", initializer=world.take_device) as thread:
        pending = deque(thread.submit(prepare, step) for step in steps[:ahead])
        for step in steps:
            if step + ahead in steps:
                pending.append(thread.submit(prepare, step + ahead))
            yield step, pending.popleft().result()
