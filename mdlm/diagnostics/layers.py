"""The size of each layer's gradient, weights, update and activations."""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch import Tensor, nn

from mdlm.diagnostics.diagnostic import Diagnostic, Step, Subject
from mdlm.learner import Learner, sum_of_squares
from mdlm.parallel.holdings import local


class LayerNorms(Diagnostic):
    def due(self, step: Step) -> bool:
        return step.logged

    @contextmanager
    def during(self, step: Step, subject: Subject) -> Iterator[None]:
        with _parameters(step, subject.learner), _activations(step, subject.learner):
            yield


@contextmanager
def _parameters(step: Step, learner: Learner) -> Iterator[None]:
    squares: dict[str, list[Tensor]] = defaultdict(list)
    before: dict[str, Tensor] = {}

    def note(kind: str, parameter: str, tensor: Tensor) -> None:
        owner, _, rest = parameter.partition(".")
        layer = _layer(int(rest.partition(".")[0])) if owner == "layers" else owner
        if parameter in learner.replica.counted:
            squares[f"{kind}/{layer}"].append(sum_of_squares([local(tensor.detach())]))

    def before_update(*_: object) -> None:  # the activations are gone by now, which makes room for the copy
        for name, weight in learner.weights.items():
            if weight.grad is not None:
                note("grad_norm", name, weight.grad)
                before[name] = local(weight.detach()).clone()

    with learner.optimizer.register_step_pre_hook(before_update):
        yield
    for name, weight in learner.weights.items():
        note("weight_norm", name, weight)
        if name in before:
            note("update_norm", name, before.pop(name).sub_(local(weight.detach())))
    clipped_by = max(1.0, learner.metrics()["train/grad_norm"] / learner.grad_clip)
    for name, total in _totals(squares, learner).items():
        norm = math.sqrt(total)
        step.metrics[name] = norm * clipped_by if name.startswith("grad_norm") else norm


@contextmanager
def _activations(step: Step, learner: Learner) -> Iterator[None]:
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
            learner.replica.scorer.register_forward_pre_hook(
                lambda _, given: is_filler.append(not given[0].maskable.any())
            )
        )
        for index, layer in enumerate(learner.replica.model.layers):
            hook = functools.partial(note, f"activation_rms/{_layer(index)}")
            hooks.enter_context(layer.register_forward_hook(hook))
        yield
    sizes = sum(learner.world.gather(sizes), Counter())
    for name, total in _totals(squares, learner).items():
        step.metrics[name] = math.sqrt(total / sizes[name])


def _totals(terms: dict[str, list[Tensor]], learner: Learner) -> dict[str, float]:
    """Each name's sum over its terms on all ranks."""
    totals: dict[str, float] = defaultdict(float)
    for sums in learner.world.gather({name: float(sum(values)) for name, values in terms.items()}):
        for name, value in sums.items():
            totals[name] += value
    return totals


def _layer(index: int) -> str:
    return f"layer_{index:02}"
