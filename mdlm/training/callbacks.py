"""Validation, logging, saving and sampling."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from mdlm.checkpoint.saver import CheckpointSaver
from mdlm.core.callback import Callback, Step
from mdlm.errors import Diverged, RewardFailed
from mdlm.evals.validation import Validation
from mdlm.models import Denoiser
from mdlm.tracking import Run, Samples, Tracker, Trackers
from mdlm.training.health import HealthCheck
from mdlm.training.run_dir import RunDir
from mdlm.training.trainer import Trainer

log = logging.getLogger(__name__)


class Validate(Callback):
    def __init__(self, validation: Validation) -> None:
        self.validation = validation

    def due(self, step: Step) -> bool:
        return step.validated

    def after(self, step: Step, trainer: Trainer) -> None:
        with trainer.inference():
            step.metrics.update(self.validation())
        trainer.nelbo = step.metrics["val/nelbo"]


class Log(Callback):
    """Sends the step's metrics, and what earlier callbacks have added to them, to the trackers."""

    def __init__(self, run: Run, trackers: Sequence[Tracker]) -> None:
        self.run = run
        self.tracker = Trackers(trackers)

    @contextmanager
    def running(self, trainer: Trainer) -> Iterator[None]:
        self.tracker.open(self.run)
        failed = True
        try:
            yield
            failed = False
        finally:
            self.tracker.close(failed)

    def due(self, step: Step) -> bool:
        return step.logged

    def after(self, step: Step, trainer: Trainer) -> None:
        stream = trainer.loader.stream
        batch_size, seq_len = stream.shape(step.number)
        metrics = {"tokens": stream.tokens(step.number), **trainer.metrics(), **trainer.meter.read()}
        metrics |= {"data/seq_len": seq_len, "data/batch_size": batch_size}
        metrics |= {f"data/share/{source}": share for source, share in stream.weights(step.number).items()}
        self.tracker.log(step.number, metrics | step.metrics)
        for name, table in step.tables.items():
            self.tracker.table(step.number, name, table)


class Save(Callback):
    """Saves healthy checkpoints and the final model, and ends a run that has diverged."""

    def __init__(self, saver: CheckpointSaver, health: HealthCheck, run_dir: RunDir) -> None:
        self.saver = saver
        self.health = health
        self.run_dir = run_dir
        self.unhealthy_since: int | None = None
        self.unsaved: Step | None = None  # the latest step, unless it has been saved

    @contextmanager
    def running(self, trainer: Trainer) -> Iterator[None]:
        try:
            yield
        except Diverged:
            self.saver.wait()
            trainer.world.on_main(lambda: self.run_dir.record_ending("diverged"))
            raise
        except RewardFailed:  # every rank has raised it, between two updates
            if (step := self.unsaved) and self.health.find_problem(step.number, None) is None:
                self.saver.save(step.number, None, wait=True)
                log.info(
                    f"Saved step {step.number}. `mdlm train run_dir={self.run_dir.path}` continues from it."
                )
            self.saver.wait()
            raise
        self.saver.close()
        if trainer.stopped_by is None:
            self.saver.save_final_model(self.run_dir.model, trainer.last_step)
        ending = "stopped" if trainer.stopped_by else "finished"
        trainer.world.on_main(lambda: self.run_dir.record_ending(ending))

    @contextmanager
    def during(self, step: Step, trainer: Trainer) -> Iterator[None]:
        yield
        self.unsaved = step
        self.health.note_step(step.batches)

    def after(self, step: Step, trainer: Trainer) -> None:
        patience = trainer.settings.max_skipped_steps
        if step.logged and (skipped := trainer.state.skipped_in_a_row) >= patience:
            raise _diverged(step, f"the loss or gradient was not finite in {skipped} steps in a row")

        nelbo = step.metrics.get("val/nelbo")
        is_last = trainer.stopped_by is not None or step.number == trainer.last_step
        if not is_last and not self.saver.is_due(step.number, nelbo):
            return
        with trainer.meter.paused():
            problem = self.health.find_problem(step.number, nelbo)
        if problem is None:
            self.unhealthy_since = self.unsaved = None
            self.saver.save(step.number, nelbo, wait=is_last)
            if trainer.stopped_by:
                log.info(f"Saved step {step.number} and stopped on {trainer.stopped_by}.")
            return
        if self.unhealthy_since is None:  # a spike may pass
            self.unhealthy_since = step.number
        if is_last or step.number - self.unhealthy_since >= patience:
            raise _diverged(step, problem)
        log.warning(f"Step {step.number} is not saved, since {problem}.")


class Sample(Callback):
    """All ranks draw the same samples in step with each other, since each holds a part of the weights."""

    def __init__(self, draw: Callable[[Denoiser], Samples], tracker: Tracker) -> None:
        self.draw = draw
        self.tracker = tracker

    def after(self, step: Step, trainer: Trainer) -> None:
        if trainer.is_due(step.number, trainer.settings.sample_every):
            with trainer.inference(), trainer.state.model.network() as network:
                self.tracker.show(step.number, self.draw(network))


def _diverged(step: Step, problem: str) -> Diverged:
    return Diverged(
        f"Training diverged by step {step.number}: {problem}. Lower optimizer.lr, lengthen lr_schedule.warmup_steps, "
        "or try hardware.precision=fp32. The last healthy checkpoint, if any, is kept, and the run continues from it."
    )
