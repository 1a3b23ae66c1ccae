"""Measures tokens a second, model FLOPs utilisation and the time lost to data."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

import torch

from mdlm.batch import Batch
from mdlm.data import SequenceStream
from mdlm.models import Denoiser
from mdlm.parallel import devices
from mdlm.parallel.world import DistContext

T = TypeVar("T")


class ThroughputMeter:
    def __init__(
        self, model: Denoiser, stream: SequenceStream, world: DistContext, dtype: torch.dtype
    ) -> None:
        self.model = model
        self.stream = stream
        self.world = world
        self.dtype = dtype
        self.peak_flops = math.inf
        self._restart()

    def timed(self, steps: Iterator[T]) -> Iterator[T]:
        """Start the clock, and yield the same items. The wait for each one counts as time lost to data."""
        self.peak_flops = devices.peak_flops(self.world.device, self.dtype, self.world.local_size)
        self._restart()
        asked = time.perf_counter()
        for item in steps:
            self.waited += time.perf_counter() - asked
            yield item
            asked = time.perf_counter()

    def count(self, step: int, batches: Sequence[Batch]) -> None:
        """Add a step's tokens and FLOPs. The head counts only where scored, and attention only where visible."""
        batch_size, seq_len = self.stream.shape(step)
        self.tokens += batch_size * seq_len
        flops = sum(
            batch.tokens.numel() * self.model.flops_per_token(batch.attended)
            + int(batch.masked.sum()) * self.model.head_flops()
            for batch in batches
        )
        own = max(len(self.world.local_indices(batch_size)), 1)  # this rank's sequences stand for everyone's
        self.flops += flops * batch_size / (own * self.world.size)

    def read(self) -> dict[str, float]:
        """Return the metrics since the last reading. All ranks call it, once the device has caught up."""
        seconds = time.perf_counter() - self.since
        metrics = {
            "perf/tokens_per_s": self.tokens / seconds,
            "perf/mfu": self.flops / seconds / self.peak_flops,
            "perf/peak_memory_bytes": devices.peak_memory(self.world.device),
            "perf/data_wait_share": max(self.world.gather(self.waited / seconds)),  # one rank holds up all
        }
        if metrics["perf/mfu"] > 1:  # the peak or the model's count of operations is wrong
            del metrics["perf/mfu"]
        self._restart()
        return metrics

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Stop the clock for work that is not training."""
        if self.world.device.type != "cpu":  # what is still queued there is training
            torch.accelerator.synchronize()
        start = time.perf_counter()
        yield
        self.since += time.perf_counter() - start

    def _restart(self) -> None:
        self.tokens = 0
        self.flops = 0.0
        self.waited = 0.0
        self.since = time.perf_counter()
