"""Files for torch's own viewers, each of one step on one rank: where the time and the memory went."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch.profiler import ProfilerActivity

from mdlm.diagnostics.diagnostic import Diagnostic, Step, Subject
from mdlm.errors import Count, UserError


@dataclass
class Traces(Diagnostic):
    every: Count

    def due(self, step: Step) -> bool:
        return step.number % self.every == 0

    @contextmanager
    def during(self, step: Step, subject: Subject) -> Iterator[None]:
        on_cuda = subject.learner.world.device.type == "cuda"
        activities = [ProfilerActivity.CPU, ProfilerActivity.CUDA] if on_cuda else [ProfilerActivity.CPU]
        with torch.profiler.profile(activities=activities, record_shapes=True) as profile:
            yield
        with subject.speedometer.paused():
            profile.export_chrome_trace(_file(step, subject, "trace.json.gz"))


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
    def during(self, step: Step, subject: Subject) -> Iterator[None]:
        torch.cuda.memory._record_memory_history(stacks="python", clear_history=True)
        try:
            yield
        finally:  # the step that runs out of memory is the one to look at
            torch.cuda.memory._dump_snapshot(_file(step, subject, "memory.pickle"))
            torch.cuda.memory._record_memory_history(enabled=None)


def _file(step: Step, subject: Subject, kind: str) -> str:
    subject.folder.mkdir(parents=True, exist_ok=True)
    return str(subject.folder / f"step_{step.number:08}_rank{subject.learner.world.rank}_{kind}")
