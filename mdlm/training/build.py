"""From a run's spec to this rank's `Trainer`. Every rank runs all of it."""

import functools
from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from mdlm.checkpoint import resume
from mdlm.checkpoint.model import ModelConfig, meta_model
from mdlm.checkpoint.saver import CheckpointSaver
from mdlm.checkpoint.state import TrainState, read_weights
from mdlm.config.instantiate import instantiate
from mdlm.core.secrets import scrub
from mdlm.errors import UserError
from mdlm.evals.bound import BoundEstimator
from mdlm.evals.validation import Validation
from mdlm.hub.repo import Repo
from mdlm.hub.uploader import Uploader
from mdlm.interop.base import bases_of, keep_base
from mdlm.interop.locate import locate
from mdlm.lm import LanguageModel
from mdlm.models import Denoiser, initialisation
from mdlm.optim import parameter_groups
from mdlm.parallel import devices
from mdlm.parallel.matrices import matrices_for
from mdlm.parallel.model import ParallelModel
from mdlm.parallel.parallelize import parallelize
from mdlm.parallel.plan import ExecutionPlan, plan_for_device
from mdlm.parallel.signals import on_stop_signal
from mdlm.parallel.world import DistContext
from mdlm.sampling import Network, Painter
from mdlm.tracking import DIAGNOSTICS, AsyncTracker, LocalTracker, Samples, TerminalTracker, Tracker
from mdlm.training import summary
from mdlm.training.callbacks import Log, Sample, Save, Validate
from mdlm.training.description import describe_for_checkpoints, describe_for_trackers, model_config
from mdlm.training.health import HealthCheck
from mdlm.training.loader import BatchLoader
from mdlm.training.resolve import downloads
from mdlm.training.run_dir import RunDir
from mdlm.training.spec import RunSpec, workload
from mdlm.training.start import find_start
from mdlm.training.tasks import TaskContext
from mdlm.training.trainer import Trainer


def build(spec: RunSpec, world: DistContext, command: list[str], cleanup: ExitStack) -> Trainer:
    """Return a trainer that is ready to run. `cleanup` takes what must outlast the process group."""
    # Where the run starts: at a checkpoint, at some weights, or at nothing.
    run_dir = RunDir.of(spec.config)
    world.on_main(lambda: cleanup.enter_context(run_dir.locked()))
    repo = Repo(spec.hub) if spec.hub.repo_id else None
    start = find_start(spec, run_dir, world, spec.hardware.dtype(world.device), repo)
    spec = replace(spec, stream=start.stream)

    # The micro-batch, the kernels, the model and the optimiser.
    plan = choose_plan(spec, world)
    summary.show(spec, plan, summary.describe_device(world.device), start)
    if not downloads(spec.config):  # a run that downloads has said so before
        world.on_main(lambda: summary.show_time(spec))
    trainer = build_trainer(spec, world, plan, start.new_parameters if start.weights else None)
    start.load(trainer, spec)

    # All that can still be refused, before the folder is written to.
    tracked = world.on_main(lambda: describe_for_trackers(spec, run_dir.path, start.run_id, start.done_steps))
    description = describe_for_checkpoints(spec, plan.dtype, tracked.id)
    has_nelbo = spec.corpus.validation.tokens and not spec.task.generates
    validate = [Validate(build_validation(spec, trainer))] if has_nelbo else []
    draw_samples = build_sampling(spec, plan.dtype)

    world.on_main(lambda: run_dir.record_start(tracked.id, spec.config, command, trainer.first_step))
    if spec.base and spec.base_folder and spec.run.init_from and not start.manifest and world.is_main:
        keep_base(spec.run.init_from, spec.base_folder, spec.base)
    world.on_main(lambda: resume.set_aside_after(run_dir.own_checkpoints(), start.done_steps))
    checkpoints = world.on_main(run_dir.own_checkpoints)
    saver = CheckpointSaver(run_dir.root, checkpoints, spec.save, trainer.state, description)
    saver.on_saved.append(run_dir.record_save)
    uploader = Uploader(repo, run_dir.path, saver) if repo and world.is_main else None
    if uploader:
        cleanup.enter_context(uploader.in_background())
    if world.size == 1:  # after a failure among many, a save under way may be waiting for a dead rank
        cleanup.callback(saver.close)
    cleanup.enter_context(on_stop_signal(trainer.stop.note_signal))

    for diagnostic in spec.diagnostics.values():
        diagnostic.folder = run_dir.path / DIAGNOSTICS
    log = Log(tracked, _trackers(spec, start.done_steps) if world.is_main else [])
    # After a step they run in this order, and at the run's end in reverse: export, upload, close the trackers.
    trainer.callbacks = [*spec.task.callbacks(), *spec.diagnostics.values(), *validate, log]
    if uploader:
        trainer.callbacks.append(uploader)
    trainer.callbacks.append(Save(saver, HealthCheck(trainer), run_dir))
    if draw_samples:  # after the save, which a failure here must not cost
        trainer.callbacks.append(Sample(draw_samples, log.tracker))
    return trainer


def choose_plan(spec: RunSpec, world: DistContext) -> ExecutionPlan:
    return plan_for_device(spec.hardware, spec.meta_model, workload(spec), world)


def build_trainer(
    spec: RunSpec, world: DistContext, plan: ExecutionPlan, initialise: Collection[str] | None = None
) -> Trainer:
    """Return a trainer without callbacks. If `initialise` names parameters, the caller loads all the others."""
    plain = meta_model(spec.config["model"], spec.corpus.vocabulary, spec.adapter)
    model = parallelize(_frozen_in(plain, plan.dtype) if spec.adapter else plain, world, plan, spec.task.loss)
    _initialise(spec, model, list(model.shard_specs if initialise is None else initialise))
    token_texts = spec.corpus.tokenizer.token_texts if spec.corpus.tokenizer else list
    groups = parameter_groups(model.plain, matrices_for(model, plan.dtype), model.weights, token_texts)
    state = TrainState(model, spec.make_optimizer(groups), spec.trainer.ema_decay)
    loader = BatchLoader(spec.stream, spec.objective, spec.run.seed, world, plan)
    load_frozen = functools.partial(_load_frozen, spec, world, plan)
    load_base = functools.partial(_frozen_model, spec, world, plan, spec.config["model"], spec.base_folder)
    context = model_config(spec).context
    spec.task.setup(TaskContext(model, loader, spec.trainer, spec.sampler, context, load_frozen, load_base))
    return Trainer(spec.trainer, spec.task, loader, state, spec.lr_schedule)


def build_validation(spec: RunSpec, trainer: Trainer) -> Validation:
    settings = spec.trainer
    corpus = spec.corpus
    byte_lengths = corpus.tokenizer.byte_lengths if corpus.tokenizer else None
    estimator = BoundEstimator(
        trainer.state.model, spec.objective.factorization, settings.eval_draws, byte_lengths=byte_lengths
    )
    batch_size = max(1, trainer.loader.plan.micro_batch_tokens // settings.seq_len)
    return Validation(
        estimator, corpus.validation, settings.seq_len, settings.eval_tokens, batch_size, trainer.world
    )


def build_sampling(spec: RunSpec, dtype: torch.dtype) -> Callable[[Denoiser], Samples] | None:
    """Return a function from the network to the run's samples, or None for none. What cannot work is refused."""
    settings = spec.trainer
    tokenizer = spec.corpus.tokenizer
    seed = spec.run.seed
    factorization = spec.objective.factorization
    context = model_config(spec).context

    def painter(model: Denoiser) -> Painter:
        return Painter(Network(model, factorization, context, dtype), spec.sampler)

    if spec.corpus.vocabulary.image and settings.samples_per_class:
        painter(spec.meta_model)  # checks the sampler
        return lambda model: painter(model).grid(settings.samples_per_class, seed)
    if tokenizer is None or not settings.prompts:
        return None

    longest_prompt = max(len(tokenizer.encode(prompt)) for prompt in settings.prompts)
    length = min(settings.sample_length, context - len(tokenizer.start_ids) - longest_prompt)
    if length < 1:
        raise UserError(f"One of trainer.prompts fills the whole context of {context} tokens. Shorten it.")
    spec.sampler.check(Network(spec.meta_model, factorization, context, dtype))

    def continue_prompts(model: Denoiser) -> Samples:
        lm = LanguageModel(model, factorization, tokenizer, context, dtype)
        texts = lm.generate_all(settings.prompts, length, seed, spec.sampler)
        return list(zip(scrub(settings.prompts), texts, strict=True))

    return continue_prompts


def _initialise(spec: RunSpec, model: ParallelModel, names: list[str]) -> None:
    """Each rank draws its own shards. A user's class is built whole on rank 0, to keep what its constructor sets."""
    if not names:
        return
    if spec.adapter or not initialisation.needs_constructor(model.plain):
        model.initialise(spec.run.seed, names)
        return
    weights = {}
    if model.world.is_main:
        initialisation.check_memory(model.plain, devices.total_memory(torch.device("cpu")))
        weights = initialisation.constructed_weights(
            lambda: instantiate(spec.config["model"], "model", vocabulary=spec.corpus.vocabulary),
            spec.run.seed,
        )
    model.world.barrier()
    for name in names:
        model.assign(name, weights.get(name))


def _load_frozen(spec: RunSpec, world: DistContext, plan: ExecutionPlan, checkpoint: str) -> ParallelModel:
    if spec.run.dry_run:  # it has no other ranks, and needs only the shapes
        folder = locate(checkpoint, "task", verify=False, weights=False)
    else:
        folder = world.on_main(lambda: locate(checkpoint, "task"))
    stored = ModelConfig.read(folder)
    if stored.model["_target_"] != spec.config["model"]["_target_"] or stored.has_nested_code:
        stored.vet(folder)
    if stored.vocabulary != spec.corpus.vocabulary:
        raise UserError(
            f"{checkpoint} has another vocabulary than this run. Name a model with the same tokenizer."
        )
    return _frozen_model(spec, world, plan, stored.model, folder)


def _frozen_model(
    spec: RunSpec, world: DistContext, plan: ExecutionPlan, recipe: dict[str, Any], folder: Path | None
) -> ParallelModel:
    plain = meta_model(recipe, spec.corpus.vocabulary).requires_grad_(False)
    plain.round_matrices(plan.dtype)
    frozen = parallelize(plain, world, plan)
    if folder and not spec.run.dry_run:
        read_weights(frozen, [*bases_of(folder), folder])
    return frozen


def _frozen_in(model: Denoiser, dtype: torch.dtype) -> Denoiser:
    """Keep the frozen weights in the precision of the products, since no small update is ever added to them."""
    frozen = {name: weight.to(dtype) for name, weight in model.named_parameters() if not weight.requires_grad}
    model.load_state_dict(frozen, strict=False, assign=True)
    return model


def _trackers(spec: RunSpec, done_steps: int) -> list[Tracker]:
    steps = spec.stream.steps
    trackers = [TerminalTracker(done_steps, steps, spec.stream.tokens(steps)), LocalTracker()]
    if done_steps < steps:
        trackers += [AsyncTracker(name, tracker) for name, tracker in spec.trackers.items()]
    return trackers
