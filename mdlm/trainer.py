"""The training loop. It takes built objects, and knows nothing of configs, ranks or kinds of model."""

import logging
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Annotated, Protocol

from pydantic import BeforeValidator

from mdlm.diagnostics import Step
from mdlm.errors import BelowOne, Count, Diverged, Natural, Positive, UserError
from mdlm.feed import Feed
from mdlm.learner import Learner
from mdlm.tracking import Samples, Speedometer, Tracker

log = logging.getLogger(__name__)

SIGNAL, TIME_LIMIT = "a signal", "trainer.max_hours"


@dataclass(frozen=True)
class TrainerSettings:
    """The `trainer` keys. conf/train.yaml says what each means."""

    steps: Count | None
    epochs: Positive | None
    batch_size: Count
    seq_len: Annotated[Natural, BeforeValidator(lambda length: length or 0)]  # 0 until the data has told it
    grad_clip: Positive | None
    ema_decay: BelowOne | None
    max_skipped_steps: Count
    max_hours: Positive | None
    log_every: Count
    eval_every: Natural | None
    eval_tokens: Count
    eval_draws: Count
    sample_every: Natural | None
    sample_length: Count
    prompts: list[str] = field(default_factory=list)
    samples_per_class: Natural = 0

    def __post_init__(self) -> None:
        if (self.steps is None) == (self.epochs is None):
            raise UserError("Set trainer.steps or trainer.epochs: one of them, not both.")


class Saver(Protocol):
    def after_step(self, step: int, nelbo: float | None, force: bool) -> None:
        """Save if this step is due or the best so far. With `force`, save and wait until it is stored."""


@dataclass
class Trainer:
    settings: TrainerSettings
    learner: Learner
    feed: Feed
    validate: Callable[[], dict[str, float]]
    sample: Callable[[], Samples] | None
    saver: Saver
    tracker: Tracker
    speedometer: Speedometer
    diagnose: Callable[[Step], AbstractContextManager[None]]
    started: float = field(default_factory=time.monotonic)
    _signalled: bool = False

    def run(self, first_step: int) -> str | None:
        """Train to the end, or until told to stop. Returns what stopped it early, if anything did."""
        last_step, settings = self.feed.stream.steps, self.settings

        def due(every: int | None) -> bool:
            return step == last_step or bool(every and step % every == 0)

        for step, batches in self.speedometer.waiting_for(self.feed.steps(range(first_step, last_step + 1))):
            validated = due(settings.eval_every)
            seen = Step(step, batches, logged=validated or due(settings.log_every), validated=validated)
            with self.diagnose(seen):
                self.learner.update(step, batches)
            self.speedometer.count(step, batches)
            metrics = self._report(seen) if seen.logged else {}
            stop = None if step == last_step else self.reason_to_stop()
            self.saver.after_step(step, metrics.get("val/nelbo"), force=bool(stop) or step == last_step)
            # After the save, which a failure here must not cost.
            if self.sample and due(settings.sample_every):
                with self.speedometer.paused(), self.learner.inference():
                    self.tracker.show(step, self.sample())
            if stop:
                log.info(f"Saved step {step} and stopped on {stop}.")
                return stop
        return None

    def _report(self, seen: Step) -> dict[str, float]:
        step, stream = seen.number, self.feed.stream
        batch_size, seq_len = stream.shape(step)
        metrics = {"tokens": stream.tokens(step), **self.learner.metrics(), **self.speedometer.read()}
        metrics |= {"data/seq_len": seq_len, "data/batch_size": batch_size}
        metrics |= {f"data/share/{source}": share for source, share in stream.shares(step).items()}
        metrics |= seen.metrics
        if (skipped := self.learner.skipped_in_a_row) >= self.settings.max_skipped_steps:
            self.tracker.log(step, metrics)
            raise Diverged(
                f"Training diverged: the loss or gradient was not finite in {skipped} steps in a row, up to step "
                f"{step}. Lower optimizer.lr, lengthen lr_schedule.warmup_steps, or try hardware.precision=fp32."
            )
        if seen.validated:
            with self.speedometer.paused(), self.learner.inference():
                metrics |= self.validate()
        self.tracker.log(step, metrics)
        for name, table in seen.tables.items():
            self.tracker.table(step, name, table)
        return metrics

    def note_signal(self) -> None:
        self._signalled = True

    def reason_to_stop(self) -> str | None:
        """The same on every rank, whichever of them got the signal."""
        limit = self.settings.max_hours
        late = limit is not None and time.monotonic() - self.started > 3600 * limit
        return (None, TIME_LIMIT, SIGNAL)[self.learner.world.max(2 if self._signalled else int(late))]
