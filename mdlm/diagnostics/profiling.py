"""Files for torch's own viewers, each of one step on one rank: where the time and the memory went."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch.profiler import ProfilerActivity

from mdlm.core.callback import Step
from mdlm.diagnostics.diagnostic import Diagnostic
from mdlm.errors import Count, UserError

if TYPE_CHECKING:
    from mdlm.training.trainer import Trainer


@dataclass
class Traces(Diagnostic):
    every: Count

    def due(self, step: Step) -> bool:
        return step.number % self.every == 0

    @contextmanager
    def during(self, step: Step, trainer: "Trainer") -> Iterator[None]:
        on_cuda = trainer.world.device.type == "cuda"
        activities = [ProfilerActivity.CPU, ProfilerActivity.CUDA] if on_cuda else [ProfilerActivity.CPU]
        with torch.profiler.profile(activities=activities, record_shapes=True) as profile:
            yield
        with trainer.meter.paused():
            profile.export_chrome_trace(_file(self.folder, step, trainer, "trace.json.gz"))


@dataclass
class MemorySnapshots(Diagnostic):
    every: Count

    def check(self, device_type: str) -> None:
        if device_type != "cuda":
            raise UserError(
                f"diagnostics=memory records CUDA's allocator, and this run is on {device_type}. "
                "Leave it out; dry_run=true counts memory on any device."
            )

    def due(self, step: Step) -> bool:
        return step.number == 1 or step.number % self.every == 0

    @contextmanager
    def during(self, step: Step, trainer: "Trainer") -> Iterator[None]:
        torch.cuda.memory._record_memory_history(stacks="python", clear_history=True)
        try:
            yield
        finally:  # the step that runs out of memory is the one to look at
            torch.cuda.memory._dump_snapshot(_file(self.folder, step, trainer, "memory.pickle"))
            torch.cuda.memory._record_memory_history(enabled=None)


def _file(folder: Path, step: Step, trainer: "Trainer", kind: str) -> str:
    folder.mkdir(parents=True, exist_ok=True)
    return str(folder / f"step_{step.number:08}_rank{trainer.world.rank}_{kind}")
