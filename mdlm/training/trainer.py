"""The training loop and the optimiser step. It takes built objects, and knows nothing of configs or files.

A step never waits for the device: whether to clip or to skip is decided there.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext

import torch
from torch import Tensor

from mdlm.batch import Batch
from mdlm.checkpoint.state import TrainState
from mdlm.config.settings import TrainerSettings
from mdlm.core.callback import Callback, Step
from mdlm.parallel.shards import local, sum_of_squares
from mdlm.tracking import ThroughputMeter
from mdlm.training.loader import BatchLoader, prefetched
from mdlm.training.stopping import StopCondition
from mdlm.training.tasks import StepOutput, Task

_SMOOTHING = 0.98  # the smoothed loss is a mean over about 50 steps


class Trainer:
    output: StepOutput  # of the latest backward pass
    _totals: dict[str, Tensor]  # its sums over all ranks, and the gradient's norm

    def __init__(
        self,
        settings: TrainerSettings,
        task: Task,
        loader: BatchLoader,
        state: TrainState,
        lr_schedule: Callable[[int, int], float],
    ) -> None:
        self.settings = settings
        self.task = task
        self.loader = loader
        self.state = state
        self.lr_schedule = lr_schedule
        self.world = loader.world
        self.peak_lrs = [group["lr"] for group in state.optimizer.param_groups]
        self.meter = ThroughputMeter(state.model.plain, loader.stream, self.world, loader.plan.dtype)
        self.stop = StopCondition(self.world, settings.max_hours)
        self.callbacks: list[Callback] = []
        self.first_step = 1
        self.last_step = loader.stream.steps
        self.stopped_by: str | None = None  # what ended the loop before its last step
        self.nelbo: float | None = None  # the latest val/nelbo

    def run(self) -> None:
        """Train to the last step, or until asked to stop."""
        with ExitStack() as running:
            for callback in self.callbacks:
                running.enter_context(callback.running(self))
            for number, batches in self.meter.timed(self.steps()):
                validated = self.is_due(number, self.settings.eval_every)
                logged = validated or self.is_due(number, self.settings.log_every)
                self.run_step(Step(number, batches, logged, validated))
                if self.stopped_by:
                    break

    def run_step(self, step: Step) -> None:
        callbacks = [callback for callback in self.callbacks if callback.due(step)]
        with self.world.stepping(step.number), ExitStack() as during:
            for callback in callbacks:
                during.enter_context(callback.during(step, self))
            self.update(step.number, step.batches)
        self.meter.count(step.number, step.batches)
        if step.number < self.last_step:
            self.stopped_by = self.stop.reason()
        for callback in callbacks:
            callback.after(step, self)

    def steps(self) -> Iterator[tuple[int, list[Batch]]]:
        """Yield the number and the micro-batches of each step that is left."""
        prepare = functools.partial(self.task.prepare, self.loader)
        numbers = range(self.first_step, self.last_step + 1)
        return prefetched(prepare, numbers, self.task.steps_ahead, self.world)

    def is_due(self, step: int, every: int | None) -> bool:
        return step == self.last_step or bool(every and step % every == 0)

    def update(self, step: int, batches: Sequence[Batch]) -> None:
        """Take one optimiser step. A step whose loss or gradient is not finite changes nothing."""
        state = self.state
        optimizer = self.state.optimizer
        is_finite = self.compute_gradients(batches)
        for group, peak_lr in zip(optimizer.param_groups, self.peak_lrs, strict=True):
            group["lr"] = peak_lr * self.lr_schedule(step, self.last_step)
        skip = (~is_finite).float()
        if getattr(optimizer, "_step_supports_amp_scaling", False):
            optimizer.found_inf = skip  # type: ignore[attr-defined]
            optimizer.step()
        elif is_finite:  # an optimiser that cannot skip on the device costs a sync
            optimizer.step()
        optimizer.zero_grad()

        in_all, in_a_row = state.skipped
        state.skipped = torch.stack([in_all + skip, (in_a_row + 1) * skip])
        loss_and_count = torch.stack([self._totals["loss"], self._totals["count"]])
        state.smoothed = torch.where(is_finite, _SMOOTHING * state.smoothed + loss_and_count, state.smoothed)
        if state.average:
            state.average.update(step)

    def compute_gradients(self, batches: Sequence[Batch]) -> Tensor:
        """Leave the clipped gradient of the global batch's loss in `.grad`, and return whether all is finite.

        Losses are only summed until the one division by all ranks' count, so micro-batches and ranks of any
        size count for exactly what they hold.
        """
        model = self.state.model
        output = self.output = self.task.step(model, batches)
        with torch.no_grad():
            sums = {"loss": output.loss, "count": output.count, **output.extra}
            gradients = {name: local(w.grad) for name, w in model.weights.items() if w.grad is not None}
            packed = torch.zeros(len(sums) + 1, device=self.world.device)  # for one all-reduce
            if self.world.leads:  # ranks that share their sequences would each report the same sums
                packed[:-1] += torch.stack(list(sums.values()))
            packed[-1] += sum_of_squares([gradients[name] for name in gradients if name in model.counted])
            *summed, squares = self.world.sum(packed)
            totals = dict(zip(sums, summed, strict=True))

            scale = 1 / totals["count"].clamp_min(1)
            norm = squares.sqrt() * scale
            clipping = ((self.settings.grad_clip or math.inf) / norm).clamp_max(1)
            torch._foreach_mul_(list(gradients.values()), scale * clipping)
            self._totals = totals | {"grad_norm": norm}
            return totals["loss"].isfinite() & norm.isfinite()

    def metrics(self) -> dict[str, float]:
        """Return the latest step's metrics. This waits for the device."""
        totals = dict(zip(self._totals, torch.stack(list(self._totals.values())).tolist(), strict=True))
        return {
            "train/loss": totals["loss"] / max(totals["count"], 1),
            "train/loss_smoothed": float(self.state.smoothed[0] / self.state.smoothed[1]),
            "train/grad_norm": totals["grad_norm"],
            "train/lr": float(self.state.optimizer.param_groups[0]["lr"]),
            "train/skipped_steps": int(self.state.skipped[0]),
            **self.task.metrics(totals),
        }

    @contextmanager
    def inference(self) -> Iterator[None]:
        """Run the model with its final weights and without gradients. The time does not count as training."""
        averaged = self.state.average.applied() if self.state.average else nullcontext()
        with self.meter.paused(), averaged, self.state.model.inference():
            yield
