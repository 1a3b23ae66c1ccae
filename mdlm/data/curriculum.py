"""How the sequence length, the batch size and the mixture change during a run."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from fractions import Fraction
from typing import Any, Protocol

import numpy as np

from mdlm.data.corpus import OPTIONAL_SOURCES
from mdlm.errors import UserError, did_you_mean


@dataclass(frozen=True)
class Phase:
    """A change that holds until a later phase changes the same thing.

    A time is a step (25000) or a fraction of the run (0.3, "25/85"). A size is a number (4096) or a multiple
    of the trainer's ("x2", "x1/2").
    """

    after: int | float | str = 0
    ramp_until: int | float | str | None = None  # None: at once. Weights move linearly, sizes by doubling.
    seq_len: int | str | None = None
    batch_size: int | str | None = None
    # Fractions of the sequences. Sources that no phase has named divide the rest by the data's own weights.
    weights: Mapping[str, float] | None = None


class Curriculum(Protocol):
    def phases(self) -> Sequence[Phase]: ...


class Constant:
    """The trainer's sizes and the data's weights throughout."""

    def phases(self) -> Sequence[Phase]:
        return []


class Phased:
    """Phases as they are written in YAML. They are checked here, so that a mistake does not wait for the data."""

    def __init__(self, phases: list[dict[str, Any]]) -> None:
        known = [field.name for field in fields(Phase)]
        for number, phase in enumerate(phases):
            if key := min(phase.keys() - known, default=None):
                raise UserError(f"Unknown key curriculum.phases.{number}.{key}. {did_you_mean(key, known)}")
            for key in "seq_len", "batch_size":
                _size(phase.get(key), 1, 1, f"curriculum.phases.{number}.{key}")
        self._phases = [Phase(**phase) for phase in phases]
        boundaries_of(self._phases, steps=1)

    def phases(self) -> Sequence[Phase]:
        return self._phases


@dataclass(frozen=True)
class CurriculumSegment:
    """The steps in (after, last]: one batch shape, and weights that move on a straight line."""

    after: int
    last: int
    batch_size: int
    seq_len: int
    first_weights: np.ndarray  # (sources,), at step `after`
    slope: np.ndarray  # their change a step

    def steps_through(self, step: int) -> int:
        return max(0, min(step, self.last) - self.after)

    def weights(self, steps: np.ndarray | int) -> np.ndarray:
        return (self.first_weights + np.multiply.outer(steps - self.after, self.slope)).clip(0, 1)

    def sequences_through(self, step: int) -> np.ndarray:
        """Return each source's quota of this segment's sequences, up to and including `step`."""
        steps = self.steps_through(step)
        return self.batch_size * steps * (self.first_weights + self.slope * (steps + 1) / 2).clip(0, 1)


def boundaries_of(phases: Sequence[Phase], steps: int) -> list[int]:
    """Return, for each phase, the step after which it starts and the step at which its ramp ends."""
    boundaries = []
    for number, phase in enumerate(phases):
        after = _step(phase.after, steps, f"curriculum.phases.{number}.after")
        key = f"curriculum.phases.{number}.ramp_until"
        boundaries += [after, after if phase.ramp_until is None else _step(phase.ramp_until, steps, key)]
    return boundaries


def check_order(boundaries: Sequence[int]) -> None:
    for index, (earlier, later) in enumerate(itertools.pairwise(boundaries), start=1):
        if later < earlier:
            key = f"curriculum.phases.{index // 2}.{'ramp_until' if index % 2 else 'after'}"
            raise UserError(
                f"{key} is step {later:,}, before the time that precedes it, step {earlier:,}. "
                "List the phases in order, and end a ramp before the next phase starts."
            )


def lay_out(
    phases: Sequence[Phase],
    boundaries: Sequence[int],
    batch_size: int,
    seq_len: int,
    data: Mapping[str, float],
) -> list[CurriculumSegment]:
    """Return segments that cover every step. The last has no end, so none depends on the run's length."""
    segments = []
    named: dict[str, float] = {}
    done = 0
    shape = batch_size, seq_len
    weights = _normalised(named, data)
    for number, phase in enumerate(phases):
        key = f"curriculum.phases.{number}"
        after = max(done, boundaries[2 * number])
        until = max(after, boundaries[2 * number + 1])
        named |= _named_weights(phase.weights or {}, data, f"{key}.weights")
        new_weights = _normalised(named, data)
        new_batch_size = _size(phase.batch_size, batch_size, shape[0], f"{key}.batch_size")
        new_seq_len = _size(phase.seq_len, seq_len, shape[1], f"{key}.seq_len")
        segments.append(CurriculumSegment(done, after, *shape, weights, 0 * weights))
        if until > after:
            slope = (new_weights - weights) / (until - after)
            batch_sizes = _doubling(shape[0], new_batch_size, after, until)
            lengths = _doubling(shape[1], new_seq_len, after, until)
            for start, last in itertools.pairwise(sorted({*batch_sizes, *lengths, until})):
                shape = batch_sizes.get(start, shape[0]), lengths.get(start, shape[1])
                reached = weights + slope * (start - after)
                segments.append(CurriculumSegment(start, last, *shape, reached, slope))
        done = until
        shape = new_batch_size, new_seq_len
        weights = new_weights
    segments.append(CurriculumSegment(done, 2**62, *shape, weights, 0 * weights))
    return [segment for segment in segments if segment.last > segment.after]


def _doubling(old: int, new: int, after: int, until: int) -> dict[int, int]:
    """Return the sizes from `old` towards `new`, by the step after which each holds. Each is compiled anew."""
    count = max(1, math.ceil(abs(math.log2(new / old))))
    return {after + (until - after) * n // count: old << n if new > old else old >> n for n in range(count)}


def _named_weights(named: Mapping[str, float], data: Mapping[str, float], key: str) -> dict[str, float]:
    if not isinstance(named, Mapping):
        raise UserError(f"{key}={named} is not allowed: write a weight for each source, as in {{sft: 0.1}}.")
    for name, weight in named.items():
        if name not in data and name not in OPTIONAL_SOURCES:
            raise UserError(f"{key} names {name}, which is not a source. {did_you_mean(str(name), data)}")
        if not isinstance(weight, int | float) or not 0 <= weight < math.inf:
            raise UserError(f"{key}.{name}={weight} is not allowed: it must be a number, 0 or greater.")
    return {name: weight for name, weight in named.items() if name in data}


def _normalised(named: Mapping[str, float], data: Mapping[str, float]) -> np.ndarray:
    """Return each source's fraction of the sequences. Those that are not `named` divide the rest as in `data`."""
    fixed = np.array([named.get(name, 0) for name in data], float)
    free = np.array([0 if name in named else weight for name, weight in data.items()], float)
    if free.any():
        if fixed.sum() > 1 + 1e-9:
            raise UserError(
                f"The curriculum's weights {dict(named)} add up to more than 1, and other sources need the "
                "rest. Write fractions of the sequences, or name every source."
            )
        fixed += max(0, 1 - fixed.sum()) * free / free.sum()
    if not fixed.any():
        raise UserError(
            f"No source has any weight (the data has {', '.join(data)}). "
            "Give one a weight in data.weights or in the curriculum, or use curriculum=constant."
        )
    return fixed / fixed.sum()


def _size(value: int | str | None, base: int, current: int, key: str) -> int:
    if value is None:
        return current
    if type(value) is int and value > 0:
        return value
    if isinstance(value, str) and value.startswith("x") and (factor := _number(value[1:])):
        return max(1, math.floor(base * factor))
    raise UserError(f"{key}={value} is not allowed: write a size, or a multiple of the trainer's such as x2.")


def _step(time: int | float | str, steps: int, key: str) -> int:
    value = _number(time)
    if value is not None and value <= 1 and type(time) is not int:
        return round(value * steps)
    if value is not None and value.denominator == 1:
        return int(value)
    raise UserError(f"{key}={time} is not allowed: write a step, or a fraction of the run such as 0.3.")


def _number(value: object) -> Fraction | None:
    try:
        number = Fraction(str(value))
    except (ValueError, ZeroDivisionError):
        return None
    return number if 0 <= number < 2**53 else None
