"""Callbacks that measure a training step, and change nothing that is learned."""

import dataclasses
import functools
import math
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.profiler import ProfilerActivity

from mdlm.batch import Batch
from mdlm.core import rng
from mdlm.core.callback import Callback, Step
from mdlm.diffusion import by_rate
from mdlm.errors import Count, UserError
from mdlm.loss.scorer import Scorer, autocast
from mdlm.models import Denoiser
from mdlm.parallel.shards import local, sum_of_squares
from mdlm.rows import Rows

if TYPE_CHECKING:
    from mdlm.training.trainer import Trainer

__all__ = ["Diagnostic", "LayerNorms", "LossBreakdown", "MemorySnapshots", "Reconstruction", "Step", "Traces"]


class Diagnostic(Callback, ABC):
    """A callback that the `diagnostics` group names. It runs before validation and logging.

    Wrap work that is not training in `trainer.meter.paused()`, and run the model inside `trainer.inference()`.
    """

    folder: Path  # in the run's folder, for any files; it may not exist yet

    @abstractmethod
    def due(self, step: Step) -> bool:
        """Return whether to measure this step. Any other runs as if the diagnostic were not there."""

    def check(self, device_type: str) -> None:
        """Raise a `UserError`, before any work, if the diagnostic cannot run on that device."""

    def file(self, step: Step, trainer: "Trainer", name: str) -> str:
        """Return a path in `folder` for this step and rank."""
        self.folder.mkdir(parents=True, exist_ok=True)
        return str(self.folder / f"step_{step.number:08}_rank{trainer.world.rank}_{name}")


class LossBreakdown(Diagnostic):
    """Sorts the step's per-token losses by masking rate and by source. It is always on."""

    def due(self, step: Step) -> bool:
        return step.logged

    def after(self, step: Step, trainer: "Trainer") -> None:
        names = list(trainer.loader.stream.corpus.sources)
        rates = np.zeros(by_rate.COLUMNS)
        nats = np.zeros(len(names))
        tokens = np.zeros(len(names))
        for batch, on_device in zip(step.batches, trainer.output.token_losses, strict=True):
            losses = on_device.cpu().numpy()
            rates += by_rate.tally(batch, losses, trainer.loader.objective.factorization).sum(axis=0)
            if batch.sources is not None:
                sequences = batch.scored.numpy() // batch.tokens.shape[1]
                nats += np.bincount(batch.sources[sequences], losses, len(names))
                tokens += np.bincount(batch.sources, batch.loss_mask.sum(axis=1), len(names))
        all_rates, all_sources = zip(*trainer.world.gather_readers((rates, [nats, tokens])), strict=True)
        step.metrics.update(by_rate.means("train", np.array(all_rates)))
        for name, total, count in zip(names, *np.sum(all_sources, axis=0).tolist(), strict=True):
            if count:
                step.metrics[f"train/loss_by_source/{name}"] = total / count


class LayerNorms(Diagnostic):
    """Measures the size of each layer's gradient, weights, update and activations."""

    def due(self, step: Step) -> bool:
        return step.logged

    @contextmanager
    def during(self, step: Step, trainer: "Trainer") -> Iterator[None]:
        with _parameter_norms(step, trainer), _activation_rms(step, trainer):
            yield


@contextmanager
def _parameter_norms(step: Step, trainer: "Trainer") -> Iterator[None]:
    model = trainer.state.model
    weights = {name: weight for name, weight in model.weights.items() if name in model.counted}
    squares: dict[str, Tensor | float] = defaultdict(float)
    before: dict[str, Tensor] = {}

    def add(metric: str, parameter: str, tensor: Tensor) -> None:
        module, *path = parameter.split(".")
        number = next(filter(str.isdigit, path), None) if module in ("layers", "network") else None
        layer = f"layer_{int(number):02}" if number else module
        squares[f"{metric}/{layer}"] += sum_of_squares([local(tensor.detach())])

    def before_update(*_: object) -> None:  # the activations are gone by now, which makes room for the copy
        for name, weight in weights.items():
            if weight.grad is not None:
                add("grad_norm", name, weight.grad)
                before[name] = local(weight.detach()).clone()

    with trainer.state.optimizer.register_step_pre_hook(before_update):
        yield
    for name, weight in weights.items():
        add("weight_norm", name, weight)
        if name in before:
            add("update_norm", name, before.pop(name).sub_(local(weight.detach())))
    clipped_by = max(1.0, trainer.metrics()["train/grad_norm"] / (trainer.settings.grad_clip or math.inf))
    for name, total in _sum_over_ranks(squares, trainer).items():
        norm = math.sqrt(total)
        step.metrics[name] = norm * clipped_by if name.startswith("grad_norm") else norm


@contextmanager
def _activation_rms(step: Step, trainer: "Trainer") -> Iterator[None]:
    model = trainer.state.model
    squares: dict[str, Tensor | float] = defaultdict(float)
    sizes: Counter[str] = Counter()
    is_filler = False  # such a micro-batch only keeps this rank in step with the others

    def before_forward(scorer: nn.Module, inputs: tuple[Batch]) -> None:
        nonlocal is_filler
        is_filler = not inputs[0].loss_mask.any()

    def add(name: str, layer: nn.Module, inputs: tuple[object, ...], output: Tensor) -> None:
        if not is_filler:
            if output.ndim == 2:  # the last layer has run only at the scored positions
                with torch.no_grad():
                    output = layer.forward(*inputs)
            squares[name] += sum_of_squares([output.detach().float()])
            sizes[name] += output.numel()

    # A layer's hooks run outside its compiled and recomputed part, so they disturb neither.
    with model.scorer.register_forward_pre_hook(before_forward), ExitStack() as hooks:
        for index, layer in enumerate(model.model.layers):
            hook = functools.partial(add, f"activation_rms/layer_{index:02}")
            hooks.enter_context(layer.register_forward_hook(hook, prepend=True))  # while it is gathered
        yield
    total_sizes = _sum_over_ranks(sizes, trainer)
    for name, total in _sum_over_ranks(squares, trainer).items():
        step.metrics[name] = math.sqrt(total / total_sizes[name])


def _sum_over_ranks(values: Mapping[str, Tensor | float], trainer: "Trainer") -> Counter[str]:
    totals: Counter[str] = Counter()
    for of_rank in trainer.world.gather({name: float(value) for name, value in values.items()}):
        totals.update(of_rank)
    return totals


@dataclass
class Reconstruction(Diagnostic):
    """Masks one validation sequence at each rate, and shows the likeliest tokens of one forward pass.

    The sequence and its masks are the same at every validation, and in every run on the same data.
    """

    rates: Annotated[list[Annotated[float, Field(gt=0, le=1)]], Field(min_length=1)]
    length: Count

    def due(self, step: Step) -> bool:
        return step.validated

    def after(self, step: Step, trainer: "Trainer") -> None:
        source = trainer.loader.stream.corpus.validation
        _, seq_len = trainer.loader.stream.shape(1)
        with trainer.inference(), trainer.state.model.network() as model:
            # A chat's prompt may fill its whole sequence, so several are tried.
            candidates = source.ordered(np.arange(min(source.count(seq_len), 64)), seq_len)
            if first := candidates[np.flatnonzero(candidates.loss_mask.any(axis=1))[:1]]:
                step.tables["reconstruction"] = [self._at(rate, first, model, trainer) for rate in self.rates]

    def _at(self, rate: float, rows: Rows, model: Denoiser, trainer: "Trainer") -> dict[str, str | float]:
        loader = trainer.loader
        scorable = np.flatnonzero(rows.loss_mask[0])
        count = math.ceil(rate * len(scorable))
        masked = np.zeros(rows.length, bool)
        masked[rng.generator(0, "reconstruction").permutation(scorable)[:count]] = True
        weights = np.ones((1, rows.length))
        batch = loader.objective.factorization.batch(rows, masked[None], weights, loader.mask_id)
        if model.reads_time:
            batch = dataclasses.replace(batch, time=np.array([rate]))
        original = rows.tokens[0]
        filled = original.copy()
        filled[masked] = _likeliest_tokens(model, trainer.state.model.scorer, batch)[:count]

        def text(ids: np.ndarray) -> str:
            tokenizer = loader.stream.corpus.tokenizer
            return tokenizer.decode(ids) if tokenizer else "".join(f"{id} " for id in ids)

        shown = scorable[: self.length]  # of a chat, the answer
        runs = np.split(shown, np.flatnonzero(np.diff(masked[shown])) + 1)
        return {
            "rate": rate,
            "accuracy": round(float(np.mean(filled[masked] == original[masked])), 3),
            "original": text(original[shown]),
            "masked": "".join("░" * len(run) if masked[run].any() else text(original[run]) for run in runs),
            "reconstruction": text(filled[shown]),
        }


def _likeliest_tokens(model: Denoiser, scorer: Scorer, batch: Batch) -> np.ndarray:
    device = model.head().device
    batch = batch.to(device)
    mask = scorer.make_mask(batch.visibility) if batch.visibility else None
    with autocast(device, scorer.dtype):
        hidden = model(batch.tokens, batch.positions, mask, **batch.conditioning)[0, batch.scored]
        return np.concatenate([model.logits(part).argmax(-1).cpu().numpy() for part in hidden.split(256)])


@dataclass
class Traces(Diagnostic):
    """Saves the profiler's trace of a step."""

    every: Count

    def due(self, step: Step) -> bool:
        return step.number % self.every == 0

    @contextmanager
    def during(self, step: Step, trainer: "Trainer") -> Iterator[None]:
        activities = [ProfilerActivity.CPU]
        if trainer.world.device.type == "cuda":
            activities.append(ProfilerActivity.CUDA)
        with torch.profiler.profile(activities=activities, record_shapes=True) as profile:
            yield
        with trainer.meter.paused():
            profile.export_chrome_trace(self.file(step, trainer, "trace.json.gz"))


@dataclass
class MemorySnapshots(Diagnostic):
    """Saves the history of CUDA's allocator over a step."""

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
            torch.cuda.memory._dump_snapshot(self.file(step, trainer, "memory.pickle"))
            torch.cuda.memory._record_memory_history(enabled=None)
