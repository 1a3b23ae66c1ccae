"""How many sequences of each step come from each source."""

import threading
from collections.abc import Sequence

import numpy as np

from mdlm.data.curriculum import CurriculumSegment

# Quotas are whole numbers of this part of a sequence. Its many divisors make weights like 1/3 and 0.465 exact.
_UNIT = 72_072_000
_BLOCK = 2048


class Mixture:
    """Keeps each source's running count of sequences within one of its running quota.

    A source gets the whole sequences that it is owed. The step's others go to the sources whose next one falls due
    soonest, as in Balinski and Young's quota method. Serving the largest fraction instead can fall further behind.
    The counts are worked out a block of steps at a time, and kept.
    """

    def __init__(self, segments: Sequence[CurriculumSegment]) -> None:
        self._segments = segments
        self._blocks: list[np.ndarray] = []
        self._quota = np.zeros(len(segments[0].slope), np.int64)  # through the last block
        self._lock = threading.Lock()

    def counts(self, step: int) -> np.ndarray:
        """Return the sequences that each source has given through `step`."""
        if step == 0 or len(self._quota) == 1:
            sequences = sum(segment.batch_size * segment.steps_through(step) for segment in self._segments)
            return np.full(len(self._quota), sequences)
        block, within = divmod(step - 1, _BLOCK)
        with self._lock:
            while len(self._blocks) <= block:
                self._blocks.append(self._next_block())
        return self._blocks[block][within]

    def _next_block(self) -> np.ndarray:
        done = len(self._blocks) * _BLOCK
        rates = self._rates(done, done + 2 * _BLOCK)  # a second block, to see when sequences fall due
        quotas = self._quota + rates.cumsum(axis=0)
        self._quota = quotas[_BLOCK - 1]
        owed, fraction = np.divmod(quotas[:_BLOCK], _UNIT)
        due = np.where(fraction > 0, _due(quotas, rates[-1], (owed + 1) * _UNIT), np.inf)
        urgency = np.lexsort((-fraction, due), axis=1)
        totals = quotas[:_BLOCK].sum(axis=1) // _UNIT

        block = []
        counts = self._blocks[-1][-1].tolist() if self._blocks else [0] * len(self._quota)
        for floors, order, total in zip(owed.tolist(), urgency.tolist(), totals.tolist(), strict=True):
            before = counts
            counts = list(map(max, counts, floors))
            spare = total - sum(counts)
            for source in order:
                if spare > 0 and counts[source] == floors[source]:
                    counts[source] += 1
                    spare -= 1
            for _ in range(-spare):  # only if weights changed beyond the look-ahead: one comes a step late
                counts[next(source for source in order if counts[source] > before[source])] -= 1
            block.append(counts)
        return np.array(block)

    def _rates(self, after: int, last: int) -> np.ndarray:
        """Return the quotas of each step in (after, last], which add up to its batch exactly: (steps, sources)."""
        parts = []
        for segment in self._segments:
            if segment.after < last and segment.last > after:
                steps = np.arange(max(after, segment.after), min(last, segment.last)) + 1
                edges = segment.weights(steps).cumsum(axis=1)
                edges = np.rint(edges / edges[:, -1:] * segment.batch_size * _UNIT).astype(np.int64)
                parts.append(np.diff(edges, axis=1, prepend=0))
        return np.concatenate(parts)


def _due(quotas: np.ndarray, last_rates: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return the step of `quotas` at which each source reaches each target, going on at its last rate if need be."""
    within = [np.searchsorted(quota, target) for quota, target in zip(quotas.T, targets.T, strict=True)]
    return np.stack(within, axis=1) + np.maximum(targets - quotas[-1], 0) / np.maximum(last_rates, 1e-9)
