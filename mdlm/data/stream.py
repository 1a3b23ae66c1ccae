"""The sequences of a run, as a pure function of the seed, the step and the place in the batch."""

import bisect
import dataclasses
import functools
import itertools
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mdlm.core.rng import generator
from mdlm.data.corpus import Corpus
from mdlm.data.curriculum import Curriculum, CurriculumSegment, boundaries_of, check_order, lay_out
from mdlm.data.source import Shuffled, interleaved
from mdlm.errors import UserError
from mdlm.rows import Rows

# Muennighoff et al., "Scaling Data-Constrained Language Models" (2023): repeats are worth little past this.
_MANY_EPOCHS = 16
_LONGEST_RUN = 2**40
# Quotas are whole numbers of this part of a sequence. Its many divisors make weights like 1/3 and 0.465 exact.
_UNIT = 72_072_000
_BLOCK = 2048


class SequenceStream:
    """Steps count from 1. `boundaries` from an earlier run keep the curriculum where that run had it."""

    def __init__(
        self,
        corpus: Corpus,
        curriculum: Curriculum,
        *,
        seed: int,
        steps: int | None = None,
        epochs: float | None = None,
        batch_size: int,
        seq_len: int,
        boundaries: list[int] | None = None,
        tokens: int | None = None,
    ) -> None:
        self.corpus = corpus
        self.seed = seed
        self._phases = phases = curriculum.phases()
        if boundaries is not None and len(boundaries) != 2 * len(phases):
            raise UserError(
                f"The run began with a curriculum of {len(boundaries) // 2} phases, and this one has "
                f"{len(phases)}. Continue with the same curriculum, or start anew with init_from."
            )
        weights = {name: corpus.weights[name] for name in corpus.sources}

        def segments_for(steps: int) -> list[CurriculumSegment]:
            return lay_out(phases, boundaries or boundaries_of(phases, steps), batch_size, seq_len, weights)

        def steps_to_reach(target: float, measure: Callable[[list[CurriculumSegment], int], float]) -> int:
            lengths = range(_LONGEST_RUN)
            return bisect.bisect_left(lengths, target, 1, key=lambda n: measure(segments_for(n), n))

        if tokens is not None:
            steps = steps_to_reach(tokens, _tokens)
        if steps is None:
            if epochs is None:
                raise UserError("The run has no length. Set trainer.steps or trainer.epochs.")
            orders = self._shuffle(segments_for(_LONGEST_RUN))
            steps = steps_to_reach(epochs * (1 - 1e-12), functools.partial(_mean_epochs, orders))
        self.steps: int = steps
        self.boundaries = boundaries or boundaries_of(phases, steps)
        check_order(self.boundaries)
        self._segments = segments_for(steps)
        self._reached = [segment for segment in self._segments if segment.after < steps]
        self._orders = self._shuffle(self._segments)
        self._mixture = Mixture(self._segments)
        self._cursors = {0: [order.start for order in self._orders]}  # of each source, as a segment starts
        largest = max(corpus.sources.values(), key=lambda source: source.tokens)
        largest.check_fits(max(segment.seq_len for segment in self._reached))

    def shape(self, step: int) -> tuple[int, int]:
        """Return the batch size and the sequence length."""
        segment = self._segments[self._segment_number(step)]
        return segment.batch_size, segment.seq_len

    def shapes(self) -> list[tuple[int, int]]:
        return list(dict.fromkeys((segment.batch_size, segment.seq_len) for segment in self._reached))

    def tokens(self, step: int) -> int:
        """Return the positions in all the sequences through `step`."""
        return _tokens(self._segments, step)

    def weights(self, step: int) -> dict[str, float]:
        """Return the fraction of this step's sequences that each source really gives."""
        counts = self._mixture.counts(step) - self._mixture.counts(step - 1)
        return dict(zip(self.corpus.sources, (counts / counts.sum()).tolist(), strict=True))

    def epochs(self) -> dict[str, float]:
        """Return how often the run goes through each source."""
        return dict(zip(self.corpus.sources, _epochs(self._orders, self._segments, self.steps), strict=True))

    def rows(self, step: int, picks: range) -> Rows:
        """Return the sequences at `picks` of this step's global batch."""
        number = self._segment_number(step)
        segment = self._segments[number]
        before = self._mixture.counts(step - 1)
        counts = self._mixture.counts(step) - before
        # Sources are dealt over the batch, so that no device gets all the short or padded sequences.
        slots = generator(self.seed, "deal", step).permutation(segment.batch_size)[picks]
        ends = counts.cumsum()
        owners = np.searchsorted(ends, slots, side="right")
        offsets = slots + (before - self._mixture.counts(segment.after) - (ends - counts))[owners]
        cursors = self._cursors_at(number)
        parts = [
            self._orders[owner].rows(cursors[owner], offsets[owners == owner].tolist(), segment.seq_len)
            for owner in sorted(set(owners.tolist()))
        ]
        rows = interleaved(parts, owners)
        vocabulary = self.corpus.vocabulary
        limit = vocabulary.inputs if vocabulary.image else vocabulary.size  # labels lie past the mask
        if rows.tokens.min() < 0 or rows.tokens.max() >= limit:
            raise UserError(
                f"Step {step} holds ids from {rows.tokens.min()} to {rows.tokens.max()}, outside the "
                f"vocabulary of {vocabulary.size:,}. Mend the source, or the vocabulary's size."
            )
        tokenizer = self.corpus.tokenizer
        return dataclasses.replace(rows, sources=owners, end_id=tokenizer.eos_id if tokenizer else None)

    def indices(self, step: int) -> tuple[int, np.ndarray]:
        """For a single source, return the sequences before this step, and the source's number for each of its own."""
        (order,) = self._orders
        before = int(self._mixture.counts(step - 1)[0])
        return before, order.indices(before, range(self.shape(step)[0]))

    def describe(self) -> str:
        lines = []
        for text, alike in itertools.groupby(self._reached, self._describe):
            segments = list(alike)
            lines.append(f"steps {segments[0].after + 1:,} to {min(segments[-1].last, self.steps):,}: {text}")
        lines = lines if len(lines) > 1 else []
        epochs = {name: f"{n:,.2f}" if n >= 0.1 else f"{n:.2g}" for name, n in self.epochs().items()}
        if len(epochs) == 1:
            lines.append(f"{epochs.popitem()[1]} epochs")
        else:
            lines.append("epochs: " + ", ".join(f"{name} {seen}" for name, seen in epochs.items()))
        for name, source in self.corpus.sources.items():
            for length in sorted({segment.seq_len for segment in self._reached}):
                if remark := source.remark(length):
                    lines.append(f"{name}: at length {length:,}, {remark}")
        return "\n".join(lines)

    def warnings(self) -> list[str]:
        found = []
        for name, seen in self.epochs().items():
            if round(seen) > _MANY_EPOCHS:
                found.append(
                    f"The run sees {name if len(self._orders) > 1 else 'the data'} {seen:,.0f} times, "
                    "so the model may learn it by heart. Watch the validation score, or add data."
                )
            elif seen == 0:
                found.append(f"{name} has no weight in this run, so it is not trained on.")
        named = {name for phase in self._phases for name, weight in (phase.weights or {}).items() if weight}
        for name in sorted(named - self.corpus.sources.keys()):
            found.append(f"The curriculum gives {name} a weight, but the data has none. The others take it.")
        if (last := max(self.boundaries, default=0)) > self.steps:
            found.append(f"The run ends at step {self.steps:,}, and the curriculum goes on to step {last:,}.")
        lengths = sorted({segment.seq_len for segment in self._segments})
        if math.lcm(*lengths) > 16 * lengths[-1]:
            found.append(
                f"Sequences of {lengths} tokens are shuffled in runs of {math.lcm(*lengths):,}, their least "
                "common multiple. Lengths that divide the longest shuffle better."
            )
        return found

    def _shuffle(self, segments: list[CurriculumSegment]) -> list[Shuffled]:
        lengths = sorted({segment.seq_len for segment in segments})
        return [source.shuffled(name, self.seed, lengths) for name, source in self.corpus.sources.items()]

    def _segment_number(self, step: int) -> int:
        if step < 1:
            raise IndexError("steps count from 1")
        return bisect.bisect_left(self._segments, step, key=lambda segment: segment.last)

    def _cursors_at(self, number: int) -> list[Any]:
        for done in range(len(self._cursors) - 1, number):
            segment = self._segments[done]
            drawn = (self._mixture.counts(segment.last) - self._mixture.counts(segment.after)).tolist()
            self._cursors[done + 1] = [
                order.advance(cursor, count, segment.seq_len)
                for order, cursor, count in zip(self._orders, self._cursors[done], drawn, strict=True)
            ]
        return self._cursors[number]

    def _describe(self, segment: CurriculumSegment) -> str:
        line = f"{segment.batch_size:,} sequences of {segment.seq_len:,}"
        named = {name for phase in self._phases for name in phase.weights or ()}
        ends = segment.weights(min(segment.last, self.steps))
        for name, start, end in zip(self.corpus.sources, segment.first_weights, ends, strict=True):
            if name in named:
                line += f", {name} {start:.1%}" + ("" if math.isclose(start, end) else f" to {end:.1%}")
        return line


def _tokens(segments: list[CurriculumSegment], steps: int) -> int:
    return sum(segment.steps_through(steps) * segment.batch_size * segment.seq_len for segment in segments)


def _epochs(orders: list[Shuffled], segments: list[CurriculumSegment], steps: int) -> list[float]:
    seen = np.zeros(len(orders))
    for segment in segments:
        per_epoch = [order.sequences_per_epoch(segment.seq_len) for order in orders]
        seen += segment.sequences_through(steps) / per_epoch
    return seen.tolist()


def _mean_epochs(orders: list[Shuffled], segments: list[CurriculumSegment], steps: int) -> float:
    """Return the epochs of a mixture: the mean over the tokens of the sources that it uses."""
    seen = np.array(_epochs(orders, segments, steps))
    return float(np.average(seen, weights=(seen > 0) * [order.source.tokens for order in orders]))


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
