"""What every rank of a training run does, from joining the others to the final model."""

import errno
import functools
import logging
import re
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TypedDict

import torch

from mdlm.checkpoint import folders, resume
from mdlm.checkpoint.saver import CheckpointSaver, Description, export
from mdlm.diagnostics import LossBreakdown, Subject, watching
from mdlm.errors import UserError
from mdlm.evals.bound import BoundEstimator
from mdlm.evals.validation import Validation
from mdlm.learner import Learner
from mdlm.lm import LanguageModel
from mdlm.parallel.execution import Execution
from mdlm.parallel.signals import on_stop_signal
from mdlm.parallel.world import agreed, joined
from mdlm.run import folder, plan, rank, records
from mdlm.run.setup import Setup
from mdlm.run.start import find_start
from mdlm.run.uploads import HubUploads, Uploads
from mdlm.sampling import Network, Painter
from mdlm.tracking import DIAGNOSTICS, Samples, read_metrics
from mdlm.trainer import SIGNAL, Trainer

log = logging.getLogger(__name__)

_NO_MEMORY = "out of memory|can't allocate memory"


class Outcome(TypedDict):
    nelbo: float | None  # the last one measured
    stopped_by: str | None


def train_rank(job: dict[str, Any]) -> Outcome:
    """Where a rank that `parallel.launch` started begins. Each node named the folder by its own clock."""
    return train(Setup(agreed(job["config"])), job["command"])


def train(setup: Setup, command: list[str]) -> Outcome:
    assert setup.run.run_dir is not None
    started, run_dir = time.monotonic(), Path(setup.run.run_dir).expanduser()
    root = folders.root_for(run_dir, setup.save.dir)
    # `stack` ends last, so that no other rank is kept waiting in a collective for rank 0's last upload.
    with explained(), ExitStack() as stack, joined(setup.hardware, setup.layout) as world:
        world.on_main(lambda: stack.enter_context(folder.claimed(run_dir, root)))
        uploads = HubUploads(setup.hub, run_dir) if setup.hub.repo_id and world.is_main else Uploads()
        start = find_start(setup, root, world, setup.hardware.dtype(world.device), uploads)
        stream = start.stream
        how = rank.choose_execution(setup, stream, world)
        plan.show(setup, stream, how, plan.describe_device(world.device), start)

        learner = rank.make_learner(setup, stream, world, how, initialise=start.weights is None)
        start.load(learner)
        run = world.on_main(lambda: records.identify(setup, run_dir, root, start))
        settings = setup.learning_settings(stream.steps, how.dtype) | {folders.RUN_ID: run.id}
        description = Description(
            setup.model_config(stream), setup.corpus.tokenizer, settings, stream.boundaries
        )
        validate = _validation(setup, learner, how)
        sample = _sampling(setup, learner, description.model.context)

        # Nothing can be refused from here on, so the folder may be written.
        world.on_main(lambda: folder.record(run_dir, setup.config, command, start.done_steps + 1))
        world.on_main(lambda: resume.set_aside_after(root, start.done_steps))
        saver = CheckpointSaver(run_dir, setup.save, learner, description, uploads.after_save)
        stack.enter_context(uploads.running(run.id, setup.save, saver.prune))
        if world.size == 1:  # after a failure among many, a save under way may be waiting for a dead rank
            stack.callback(saver.close)
        feed = rank.make_feed(setup, stream, world, how)
        with records.opened(setup, run, stream, world) as tracker:
            speedometer = rank.make_speedometer(setup, stream, world, how)
            subject = Subject(learner, feed, speedometer, run_dir / DIAGNOSTICS)
            diagnose = functools.partial(watching, [LossBreakdown(), *setup.diagnostics.values()], subject)
            trainer = Trainer(
                setup.trainer, learner, feed, validate, sample, saver, tracker, speedometer, diagnose, started
            )
            stack.enter_context(on_stop_signal(trainer.note_signal))
            stopped_by = trainer.run(start.done_steps + 1)
            saver.close()
            if not stopped_by:  # before waiting for a slow tracker
                export(run_dir / "model", learner, description, stream.steps, setup.save.dtype)
                uploads.add_model(run_dir / "model", stream.steps)

        if stopped_by:
            log.info(f"To continue, run the same command with run_dir={run_dir}")
        else:
            log.info(
                f"Done in {time.monotonic() - started:,.0f} s. The model and its curves are in {run_dir}"
            )
            stopped_by = SIGNAL if trainer.reason_to_stop() == SIGNAL else None  # a sweep must still end
        bounds = [record["val/nelbo"] for record in read_metrics(run_dir) if "val/nelbo" in record]
        return Outcome(nelbo=world.gather([start.nelbo, *bounds][-1])[0], stopped_by=stopped_by)


@contextmanager
def explained() -> Iterator[None]:
    """Running out of memory or disk is not a bug, and says which key to change."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        causes = (error, error.__cause__)  # a pipeline stage wraps it
        if not any(
            isinstance(cause, MemoryError | torch.OutOfMemoryError) or re.search(_NO_MEMORY, str(cause))
            for cause in causes
        ):
            raise
        raise UserError(
            "The device ran out of memory. Lower hardware.micro_batch_size, or set "
            "hardware.activation_checkpoint=full; neither changes what is learned. "
            "dry_run=true shows what a setting needs."
        ) from None
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise UserError(
            f"{error.strerror}{f' at {error.filename}' if error.filename else ''}. "
            "Make room, then run again with the same run_dir to continue from the last checkpoint."
        ) from None


def _validation(setup: Setup, learner: Learner, how: Execution) -> Validation:
    trainer, corpus = setup.trainer, setup.corpus
    byte_lengths = corpus.tokenizer.byte_lengths if corpus.tokenizer else None
    estimator = BoundEstimator(
        learner.replica, setup.objective.factorization, trainer.eval_draws, byte_lengths=byte_lengths
    )
    rows = max(1, how.pass_tokens // trainer.seq_len)
    return Validation(estimator, corpus.validation, trainer.seq_len, trainer.eval_tokens, rows, learner.world)


def _sampling(setup: Setup, learner: Learner, context: int) -> Callable[[], Samples] | None:
    """All ranks draw the same samples in step with each other, since each holds a part of the weights."""
    trainer, replica, tokenizer = setup.trainer, learner.replica, setup.corpus.tokenizer
    factorization, dtype, seed = setup.objective.factorization, replica.scorer.dtype, setup.run.seed

    def paint() -> Samples:
        with replica.network() as model:
            painter = Painter(Network(model, factorization, context, dtype), setup.sampler)
            return painter.grid(trainer.samples_per_class, seed)

    def write() -> Samples:
        with replica.network() as model:
            lm = LanguageModel(model, factorization, tokenizer, context, dtype)
            texts = lm.generate_all(trainer.prompts, min(trainer.sample_length, room), seed, setup.sampler)
            return list(zip(trainer.prompts, texts, strict=True))

    network = Network(replica.plain, factorization, context, dtype)
    if setup.corpus.vocabulary.image and trainer.samples_per_class:
        Painter(network, setup.sampler)  # refuses a sampler that does not suit
        return paint
    if tokenizer is None or not trainer.prompts:
        return None
    room = context - max(len(tokenizer.encode(prompt)) for prompt in trainer.prompts)
    if room < 1:
        raise UserError(f"One of trainer.prompts fills the whole context of {context} tokens. Shorten it.")
    setup.sampler.check(network)
    return write
