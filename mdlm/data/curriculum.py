"""How row length, batch size and the mixture change during a run."""

import fractions
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Protocol

from mdlm.errors import UserError, did_you_mean


@dataclass(frozen=True)
class Phase:
    """A change that holds until a later phase changes the same thing.

    A time is a step (25000) or a fraction of the run (0.3, "25/85"). A size is a number (4096) or a multiple
    of the trainer's ("x2", "x1/2").
    """

    after: int | float | str = 0
    ramp_until: int | float | str | None = None  # None: at once. Shares move linearly, sizes by doubling.
    seq_len: int | str | None = None
    batch_size: int | str | None = None
    # Shares of the rows. Sources that no phase has named divide the rest by the data's own weights.
    weights: Mapping[str, float] | None = None


class Curriculum(Protocol):
    def phases(self) -> Sequence[Phase]: ...


class Constant:
    """The trainer's sizes and the data's weights throughout."""

    def phases(self) -> Sequence[Phase]:
        return []


class Phased:
    """Phases as they are written in YAML."""

    def __init__(self, phases: list[dict[str, Any]]) -> None:
        known = [field.name for field in fields(Phase)]
        for number, phase in enumerate(phases):
            for key in phase.keys() - known:
                raise UserError(f"Unknown key curriculum.phases.{number}.{key}. {did_you_mean(key, known)}")
        self._phases = [Phase(**phase) for phase in phases]
        # So that a mistake does not wait for the data to be tokenised.
        boundaries_of(self._phases, steps=1)
        for (number, phase), key in itertools.product(enumerate(phases), ("seq_len", "batch_size")):
            size_of(phase.get(key), 1, 1, f"curriculum.phases.{number}.{key}")

    def phases(self) -> Sequence[Phase]:
        return self._phases


def boundaries_of(phases: Sequence[Phase], steps: int) -> list[int]:
    """For each phase, the step after which it starts and the step at which its ramp ends."""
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


def size_of(value: int | str | None, base: int, current: int, key: str) -> int:
    if value is None:
        return current
    if type(value) is int and value > 0:
        return value
    if isinstance(value, str) and value.startswith("x") and (factor := _number(value[1:])):
        return max(1, math.floor(base * factor))
    raise UserError(
        f"{key}={value} is not allowed: write a positive whole number, or a multiple of the trainer's "
        "value such as x2 or x1/2."
    )


def _step(time: int | float | str, steps: int, key: str) -> int:
    value = _number(time)
    if value is not None and value <= 1 and type(time) is not int:
        return round(value * steps)
    if value is not None and value.denominator == 1:
        return int(value)
    raise UserError(
        f"{key}={time} is not allowed: write a step such as 25000, "
        "or a fraction of the run such as 0.3 or 25/85."
    )


def _number(value: object) -> fractions.Fraction | None:
    try:
        number = fractions.Fraction(str(value))
    except (ValueError, ZeroDivisionError):
        return None
    return number if 0 <= number < 2**53 else None
