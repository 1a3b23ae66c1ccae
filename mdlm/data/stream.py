"""The rows of a run, as a pure function of the seed, the step and the row's place in the batch."""

import bisect
import dataclasses
import itertools
import math
from typing import Any

import numpy as np

from mdlm.core.rng import generator
from mdlm.data.corpus import Corpus
from mdlm.data.curriculum import Curriculum, boundaries_of, check_order
from mdlm.data.mixture import Mixture
from mdlm.data.source import Shuffled, interleaved
from mdlm.data.stages import CurriculumSegment, lay_out
from mdlm.errors import UserError
from mdlm.rows import Rows

# Muennighoff et al., "Scaling Data-Constrained Language Models" (2023): repeats are worth little past this.
_MANY_EPOCHS = 16
_LONGEST_RUN = 2**40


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
        self.corpus, self.seed = corpus, seed
        self._phases = phases = curriculum.phases()
        if boundaries is not None and len(boundaries) != 2 * len(phases):
            raise UserError(
                f"The run began with a curriculum of {len(boundaries) // 2} phases, and this one has "
                f"{len(phases)}. Continue with the same curriculum, or start anew with init_from."
            )
        weights = {name: corpus.weights[name] for name in corpus.sources}

        def stages_for(steps: int) -> list[CurriculumSegment]:
            return lay_out(phases, boundaries or boundaries_of(phases, steps), batch_size, seq_len, weights)

        if tokens is not None:
            steps = bisect.bisect_left(
                range(_LONGEST_RUN), tokens, lo=1, key=lambda steps: _tokens(stages_for(steps), steps)
            )
        if steps is None:
            if epochs is None:
                raise UserError("The run has no length. Set trainer.steps or trainer.epochs.")
            orders = self._shuffle(stages_for(_LONGEST_RUN))
            steps = bisect.bisect_left(
                range(_LONGEST_RUN),
                epochs * (1 - 1e-12),
                lo=1,
                key=lambda steps: _mean_epochs(orders, stages_for(steps), steps),
            )
        self.steps: int = steps
        self.boundaries = boundaries or boundaries_of(phases, steps)
        check_order(self.boundaries)
        self._stages = stages_for(steps)
        self._reached = [stage for stage in self._stages if stage.after < steps]
        self._orders = self._shuffle(self._stages)
        self._mixture = Mixture(self._stages)
        self._cursors = {
            0: [order.start for order in self._orders]
        }  # where each source stands as a stage starts
        largest = max(corpus.sources.values(), key=lambda source: source.tokens)
        largest.check_fits(max(stage.seq_len for stage in self._reached))

    def shape(self, step: int) -> tuple[int, int]:
        """(batch size, row length)"""
        stage = self._stages[self._stage_number(step)]
        return stage.batch_size, stage.seq_len

    def shapes(self) -> list[tuple[int, int]]:
        return list(dict.fromkeys((stage.batch_size, stage.seq_len) for stage in self._reached))

    def tokens(self, step: int) -> int:
        """Positions in all the rows through `step`."""
        return _tokens(self._stages, step)

    def shares(self, step: int) -> dict[str, float]:
        """The part of this step's rows that each source really gives."""
        counts = self._mixture.counts(step) - self._mixture.counts(step - 1)
        return dict(zip(self.corpus.sources, (counts / counts.sum()).tolist(), strict=True))

    def epochs(self) -> dict[str, float]:
        """How often the run goes through each source."""
        return dict(zip(self.corpus.sources, _epochs(self._orders, self._stages, self.steps), strict=True))

    def rows(self, step: int, picks: range) -> Rows:
        """The rows at `picks` of this step's global batch."""
        number = self._stage_number(step)
        stage = self._stages[number]
        before = self._mixture.counts(step - 1)
        counts = self._mixture.counts(step) - before
        # Sources are dealt over the batch, so that no device gets all the short or padded rows.
        slots = generator(self.seed, "deal", step).permutation(stage.batch_size)[picks]
        ends = counts.cumsum()
        owners = np.searchsorted(ends, slots, side="right")
        offsets = slots + (before - self._mixture.counts(stage.after) - (ends - counts))[owners]
        cursors = self._cursors_at(number)
        parts = [
            self._orders[owner].rows(cursors[owner], offsets[owners == owner].tolist(), stage.seq_len)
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

    def describe(self) -> str:
        lines = []
        for text, alike in itertools.groupby(self._reached, self._describe):
            stages = list(alike)
            lines.append(f"steps {stages[0].after + 1:,} to {min(stages[-1].last, self.steps):,}: {text}")
        lines = lines if len(lines) > 1 else []
        epochs = {
            name: f"{seen:,.2f}" if seen >= 0.1 else f"{seen:.2g}" for name, seen in self.epochs().items()
        }
        if len(epochs) == 1:
            lines.append(f"{epochs.popitem()[1]} epochs")
        else:
            lines.append("epochs: " + ", ".join(f"{name} {seen}" for name, seen in epochs.items()))
        for name, source in self.corpus.sources.items():
            for length in sorted({stage.seq_len for stage in self._reached}):
                if remark := source.remark(length):
                    lines.append(f"{name}: at length {length:,}, {remark}")
        return "\n".join(lines)

    def warnings(self) -> list[str]:
        found = []
        for name, seen in self.epochs().items():
            if round(seen) > _MANY_EPOCHS:
                found.append(
                    f"The run sees {name if len(self._orders) > 1 else 'the data'} {seen:,.0f} times, "
                    "so the model may learn it by heart. Watch val/nelbo, or add data."
                )
            elif seen == 0:
                found.append(f"{name} has no weight in this run, so it is not trained on.")
        named = {name for phase in self._phases for name, share in (phase.weights or {}).items() if share}
        for name in sorted(named - self.corpus.sources.keys()):
            found.append(
                f"The curriculum gives {name} a share, but the data has none. The other sources take it."
            )
        if (last := max(self.boundaries, default=0)) > self.steps:
            found.append(f"The run ends at step {self.steps:,}, and the curriculum goes on to step {last:,}.")
        lengths = sorted({stage.seq_len for stage in self._stages})
        if math.lcm(*lengths) > 16 * lengths[-1]:
            found.append(
                f"Rows of {lengths} tokens are shuffled in runs of {math.lcm(*lengths):,}, their least "
                "common multiple. Lengths that divide the longest shuffle better."
            )
        return found

    def _shuffle(self, stages: list[CurriculumSegment]) -> list[Shuffled]:
        lengths = sorted({stage.seq_len for stage in stages})
        return [source.shuffled(name, self.seed, lengths) for name, source in self.corpus.sources.items()]

    def _stage_number(self, step: int) -> int:
        if step < 1:
            raise IndexError("steps count from 1")
        return bisect.bisect_left(self._stages, step, key=lambda stage: stage.last)

    def _cursors_at(self, number: int) -> list[Any]:
        for done in range(len(self._cursors) - 1, number):
            stage = self._stages[done]
            drawn = (self._mixture.counts(stage.last) - self._mixture.counts(stage.after)).tolist()
            self._cursors[done + 1] = [
                order.advance(cursor, rows, stage.seq_len)
                for order, cursor, rows in zip(self._orders, self._cursors[done], drawn, strict=True)
            ]
        return self._cursors[number]

    def _describe(self, stage: CurriculumSegment) -> str:
        last = min(stage.last, self.steps)
        line = f"{stage.batch_size:,} rows of {stage.seq_len:,}"
        named = {name for phase in self._phases for name in phase.weights or ()}
        for name, start, end in zip(
            self.corpus.sources, stage.shares_before, stage.shares(last), strict=True
        ):
            if name in named:
                line += f", {name} {start:.1%}" + ("" if math.isclose(start, end) else f" to {end:.1%}")
        return line


def _tokens(stages: list[CurriculumSegment], steps: int) -> int:
    return sum(stage.steps_through(steps) * stage.batch_size * stage.seq_len for stage in stages)


def _epochs(orders: list[Shuffled], stages: list[CurriculumSegment], steps: int) -> list[float]:
    seen = np.zeros(len(orders))
    for stage in stages:
        seen += stage.rows_through(steps) / [order.rows_per_epoch(stage.seq_len) for order in orders]
    return seen.tolist()


def _mean_epochs(orders: list[Shuffled], stages: list[CurriculumSegment], steps: int) -> float:
    """Epochs of a mixture: the mean over the tokens of the sources that it uses."""
    seen = np.array(_epochs(orders, stages, steps))
    return float(np.average(seen, weights=(seen > 0) * [order.source.tokens for order in orders]))
