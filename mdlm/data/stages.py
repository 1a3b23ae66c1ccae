"""A curriculum laid out over the steps of one run."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from mdlm.data.curriculum import Phase, size_of
from mdlm.data.names import WELL_KNOWN
from mdlm.errors import UserError, did_you_mean

_NEVER = 2**62


@dataclass(frozen=True)
class CurriculumSegment:
    """The steps in (after, last]: one shape, and shares that move on a straight line."""

    after: int
    last: int
    batch_size: int
    seq_len: int
    shares_before: np.ndarray  # (sources,), at step `after`
    slope: np.ndarray  # their change a step

    def steps_through(self, step: int) -> int:
        return max(0, min(step, self.last) - self.after)

    def shares(self, steps: np.ndarray | int) -> np.ndarray:
        return (self.shares_before + np.multiply.outer(steps - self.after, self.slope)).clip(0, 1)

    def rows_through(self, step: int) -> np.ndarray:
        """Each source's quota of this stage's rows, up to and including `step`."""
        steps = self.steps_through(step)
        return self.batch_size * steps * (self.shares_before + self.slope * (steps + 1) / 2).clip(0, 1)


def lay_out(
    phases: Sequence[Phase],
    boundaries: Sequence[int],
    batch_size: int,
    seq_len: int,
    weights: Mapping[str, float],
) -> list[CurriculumSegment]:
    """Stages that cover every step from 1 on. The last has no end, so none depends on the run's length."""
    stages = []
    named: dict[str, float] = {}
    done, shape, shares = 0, (batch_size, seq_len), _shares(named, weights)
    for number, phase in enumerate(phases):
        key = f"curriculum.phases.{number}"
        after = max(done, boundaries[2 * number])
        until = max(after, boundaries[2 * number + 1])
        named |= _present(phase.weights, weights, f"{key}.weights")
        new_shares = _shares(named, weights)
        new_shape = (
            size_of(phase.batch_size, batch_size, shape[0], f"{key}.batch_size"),
            size_of(phase.seq_len, seq_len, shape[1], f"{key}.seq_len"),
        )
        stages.append(CurriculumSegment(done, after, *shape, shares, 0 * shares))
        if until > after:
            slope = (new_shares - shares) / (until - after)
            batch_sizes, lengths = (
                _doubling(*ends, after, until) for ends in zip(shape, new_shape, strict=True)
            )
            for start, last in itertools.pairwise(sorted({*batch_sizes, *lengths, until})):
                shape = batch_sizes.get(start, shape[0]), lengths.get(start, shape[1])
                stages.append(CurriculumSegment(start, last, *shape, shares + slope * (start - after), slope))
        done, shape, shares = until, new_shape, new_shares
    stages.append(CurriculumSegment(done, _NEVER, *shape, shares, 0 * shares))
    return [stage for stage in stages if stage.last > stage.after]


def _doubling(old: int, new: int, after: int, until: int) -> dict[int, int]:
    """The sizes on the way from `old` to `new`, each under the step after which it holds.

    Doubling keeps the shapes few, and each new shape is compiled anew.
    """
    count = max(1, math.ceil(abs(math.log2(new / old))))
    sizes = [old << times if new > old else old >> times for times in range(count)]
    return {after + (until - after) * index // count: size for index, size in enumerate(sizes)}


def _present(named: Mapping[str, float] | None, weights: Mapping[str, float], key: str) -> dict[str, float]:
    if named is None:
        return {}
    if not isinstance(named, Mapping):
        raise UserError(f"{key}={named} is not allowed: write a share for each source, as in {{sft: 0.1}}.")
    for name, share in named.items():
        if name not in weights and name not in WELL_KNOWN:
            raise UserError(
                f"{key} names {name}, which is not a source of the data. {did_you_mean(str(name), weights)}"
            )
        if not isinstance(share, int | float) or not 0 <= share < math.inf:
            raise UserError(f"{key}.{name}={share} is not allowed: it must be a number, 0 or greater.")
    return {name: share for name, share in named.items() if name in weights}


def _shares(named: Mapping[str, float], weights: Mapping[str, float]) -> np.ndarray:
    fixed = np.array([named.get(name, 0) for name in weights], float)
    free = np.array([0 if name in named else weight for name, weight in weights.items()], float)
    if free.any():
        if fixed.sum() > 1 + 1e-9:
            raise UserError(
                f"The curriculum's weights {dict(named)} add up to more than 1, and other sources need the "
                "rest. Write shares of the rows, or name every source."
            )
        fixed += max(0, 1 - fixed.sum()) * free / free.sum()
    if not fixed.any():
        raise UserError(
            f"No source has any weight (the data has {', '.join(weights)}). "
            "Give one a weight in data.weights or in the curriculum, or use curriculum=constant."
        )
    return fixed / fixed.sum()
