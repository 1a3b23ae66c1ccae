"""Tokens a second and model FLOPs utilisation, over the training steps since the last reading."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from mdlm.batch import Batch
from mdlm.data import RowStream
from mdlm.models import Denoiser
from mdlm.parallel import devices
from mdlm.parallel.world import World


class Speedometer:
    def __init__(self, model: Denoiser, stream: RowStream, world: World, peak_flops: float) -> None:
        self.model, self.stream, self.world, self.peak_flops = model, stream, world, peak_flops
        self.tokens, self.flops, self.since = 0, 0.0, time.perf_counter()

    def count(self, step: int, batches: Sequence[Batch]) -> None:
        """The head counts only at scored positions, and attention only between tokens that see each other."""
        batch_size, seq_len = self.stream.shape(step)
        self.tokens += batch_size * seq_len
        flops = sum(
            batch.tokens.numel() * self.model.flops_per_token(batch.attended)
            + int(batch.weights.count_nonzero()) * self.model.head_flops()
            for batch in batches
        )
        # This rank's rows stand for everyone's.
        self.flops += flops * batch_size / (max(len(self.world.share(batch_size)), 1) * self.world.size)

    def read(self) -> dict[str, float]:
        """Call it once the device has caught up."""
        seconds = time.perf_counter() - self.since
        metrics = {
            "perf/tokens_per_s": self.tokens / seconds,
            "perf/mfu": self.flops / seconds / self.peak_flops,
            "perf/peak_memory_bytes": devices.peak_memory(self.world.device),
        }
        self.tokens, self.flops, self.since = 0, 0.0, time.perf_counter()
        return metrics

    @contextmanager
    def paused(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.since += time.perf_counter() - start
