"""The size of each layer's gradient, weights, update and activations."""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from torch import Tensor, nn

from mdlm.core.callback import Step
from mdlm.diagnostics.diagnostic import Diagnostic
from mdlm.parallel.shards import local, sum_of_squares

if TYPE_CHECKING:
    from mdlm.training.trainer import Trainer


class LayerNorms(Diagnostic):
    def due(self, step: Step) -> bool:
        return step.logged

    @contextmanager
    def during(self, step: Step, trainer: "Trainer") -> Iterator[None]:
        with _parameters(step, trainer), _activations(step, trainer):
            yield


@contextmanager
def _parameters(step: Step, trainer: "Trainer") -> Iterator[None]:
    squares: dict[str, list[Tensor]] = defaultdict(list)
    before: dict[str, Tensor] = {}

    def note(kind: str, parameter: str, tensor: Tensor) -> None:
        owner, _, rest = parameter.partition(".")
        layer = _layer(int(rest.partition(".")[0])) if owner == "layers" else owner
        if parameter in trainer.state.model.counted:
            squares[f"{kind}/{layer}"].append(sum_of_squares([local(tensor.detach())]))

    def before_update(*_: object) -> None:  # the activations are gone by now, which makes room for the copy
        for name, weight in trainer.state.model.weights.items():
            if weight.grad is not None:
                note("grad_norm", name, weight.grad)
                before[name] = local(weight.detach()).clone()

    with trainer.state.optimizer.register_step_pre_hook(before_update):
        yield
    for name, weight in trainer.state.model.weights.items():
        note("weight_norm", name, weight)
        if name in before:
            note("update_norm", name, before.pop(name).sub_(local(weight.detach())))
    clipped_by = max(1.0, trainer.metrics()["train/grad_norm"] / (trainer.settings.grad_clip or math.inf))
    for name, total in _totals(squares, trainer).items():
        norm = math.sqrt(total)
        step.metrics[name] = norm * clipped_by if name.startswith("grad_norm") else norm


@contextmanager
def _activations(step: Step, trainer: "Trainer") -> Iterator[None]:
    """A layer's hooks run outside its compiled and recomputed part, so they disturb neither."""
    squares: dict[str, list[Tensor]] = defaultdict(list)
    sizes: Counter[str] = Counter()
    is_filler: list[bool] = []  # for each pass: it only keeps this rank in step with the others

    def note(name: str, layer: nn.Module, inputs: object, output: Tensor) -> None:
        if not is_filler[-1]:
            squares[name].append(sum_of_squares([output.detach().float()]))
            sizes[name] += output.numel()

    with ExitStack() as hooks:
        hooks.enter_context(
            trainer.state.model.scorer.register_forward_pre_hook(
                lambda _, given: is_filler.append(not given[0].loss_mask.any())
            )
        )
        for index, layer in enumerate(trainer.state.model.model.layers):
            hook = functools.partial(note, f"activation_rms/{_layer(index)}")
            hooks.enter_context(layer.register_forward_hook(hook))
        yield
    sizes = sum(trainer.world.gather(sizes), Counter())
    for name, total in _totals(squares, trainer).items():
        step.metrics[name] = math.sqrt(total / sizes[name])


def _totals(terms: dict[str, list[Tensor]], trainer: "Trainer") -> dict[str, float]:
    """Each name's sum over its terms on all ranks."""
    totals: dict[str, float] = defaultdict(float)
    for sums in trainer.world.gather({name: float(sum(values)) for name, values in terms.items()}):
        for name, value in sums.items():
            totals[name] += value
    return totals


def _layer(index: int) -> str:
    return f"layer_{index:02}"
