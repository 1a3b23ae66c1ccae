"""A run's components together with its data and its shapes. It has no weights and no processes yet."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mdlm.checkpoint import tensors
from mdlm.checkpoint.model import Base, meta_model
from mdlm.data import Corpus, SequenceStream
from mdlm.diffusion import Draw
from mdlm.loss import CrossEntropy
from mdlm.models import Denoiser
from mdlm.parallel.mesh import ParallelDims
from mdlm.parallel.plan import Workload, make_plan
from mdlm.parallel.stage import allowed
from mdlm.parallel.world import broadcast
from mdlm.training import init_checkpoint
from mdlm.training.components import Components, instantiate_components
from mdlm.training.resolve import open_corpus
from mdlm.training.tasks import PostTraining


@dataclass(frozen=True)
class RunSpec(Components):
    corpus: Corpus
    stream: SequenceStream
    meta_model: Denoiser  # for counting and checking; the model that is trained is another instance
    init_checkpoint: Path | None  # holds the config and tokenizer of the model that the run started from
    base: Base | None  # the weights that it needs until its end: an adapter's base, or a task's reference
    base_folder: Path | None
    dims: ParallelDims


def make_spec(config: dict[str, Any], corpus: Corpus | None = None) -> RunSpec:
    """`config` comes from `resolve`. A process that has not opened the corpus yet finds it in the cache."""
    components = instantiate_components(config)
    corpus = corpus or open_corpus(config)
    checkpoint = init_checkpoint.folder(config)
    if checkpoint:
        init_checkpoint.check_vocabulary(checkpoint, corpus)
    model = meta_model(config["model"], corpus.vocabulary, components.adapter)
    base = base_folder = None
    needs_base = components.adapter or components.task.needs_base
    if checkpoint and needs_base and (tensors.weight_files(checkpoint) or not components.run.dry_run):
        base, base_folder = init_checkpoint.find_start_of_run(config)
    components = replace(components, objective=model.adapt_objective(components.objective))

    stream = make_stream(components, corpus)
    lengths = [components.trainer.seq_len, *(length for _, length in stream.shapes())]
    model.check_length(max(lengths))
    candidates = [
        RunSpec(
            **vars(components),
            corpus=corpus,
            stream=stream,
            meta_model=model,
            init_checkpoint=checkpoint,
            base=base,
            base_folder=base_folder,
            dims=dims,
        )
        for dims in allowed(components.hardware.candidate_dims, model, lengths)
    ]
    return _least_split_that_fits(candidates)


def make_stream(
    components: Components, corpus: Corpus, boundaries: list[int] | None = None
) -> SequenceStream:
    """`boundaries` are the steps at which a resumed run's curriculum changes phase."""
    trainer = components.trainer
    return SequenceStream(
        corpus,
        components.curriculum,
        seed=components.run.seed,
        boundaries=boundaries,
        steps=trainer.steps,
        batch_size=trainer.batch_size,
        seq_len=trainer.seq_len,
    )


def workload(spec: RunSpec) -> Workload:
    """Measure one rank's work on a sequence of the first and the last step, which suits any source and objective."""
    stream = spec.stream
    model = spec.meta_model
    mask_id = spec.corpus.vocabulary.mask_id
    first, last = (
        spec.objective.noise(stream.rows(step, range(1)), Draw(0, step, range(1), 1), mask_id)
        for step in (1, stream.steps)
    )
    expansion = first.tokens.numel() / stream.shape(1)[1]
    is_autoregressive = spec.objective.factorization.block_length(2) == 1  # each token is a block of its own
    # On average half of the tokens are masked, in each copy of a sequence that the objective makes.
    scored_share = 1 if is_autoregressive else len(first.tokens) / 2
    flops_per_token = expansion * model.flops_per_token(first.attended) + scored_share * model.head_flops()
    trained, untrained = spec.task.passes(spec.corpus)
    # Beside the trained model, a device holds its part of a reference, and a whole copy to generate with.
    copies = (spec.task.needs_base and not spec.adapter) / spec.dims.shard
    copies += spec.task.generates and spec.dims.shard > 1
    return Workload(
        seq_len=spec.trainer.seq_len,
        longest=max(length for _, length in stream.shapes()),
        expansion=expansion,
        uses_masks=bool(first.visibility or last.visibility) and model.isolates_segments,
        flops=flops_per_token * (trained + untrained / 3) * stream.tokens(stream.steps) / spec.dims.ranks,
        step_tokens=trained
        * max(batch_size * length for batch_size, length in stream.shapes())
        / spec.dims.readers,
        dims=spec.dims,
        needs_logits=not CrossEntropy.is_plain(spec.task.loss),
        other_copies=copies,
        has_few_shapes=not isinstance(spec.task, PostTraining),
    )


def _least_split_that_fits(candidates: list[RunSpec]) -> RunSpec:
    """Pick the least split layout that fits one sequence in memory, or else the most split one."""
    *less_split, most_split = candidates
    if less_split:
        device = most_split.hardware.planned_device(most_split.run.dry_run)
        device = replace(device, memory=broadcast(device.memory))
        for spec in less_split:
            if make_plan(spec.hardware, spec.meta_model, workload(spec), device).fits:
                return spec
    return most_split
