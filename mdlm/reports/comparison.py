"""Arms side by side: each at its best learning rate, and paired by seed with a baseline."""

import re
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from mdlm.errors import UserError, did_you_mean
from mdlm.reports import factors
from mdlm.reports.factors import Settings
from mdlm.reports.intervals import Estimate, estimate
from mdlm.reports.runs import Run, default_settings

RATE = "optimizer.lr"


@dataclass
class Arm:
    """The runs that differ only in their seed."""

    settings: Settings  # of the keys that vary
    runs: dict[str, Run] = field(default_factory=dict)  # by seed
    finals: dict[str, float] = field(default_factory=dict)  # by seed, of the runs that finished

    @property
    def result(self) -> Estimate | None:
        return estimate(self.finals.values())

    @property
    def missing(self) -> list[Run]:
        return [run for seed, run in self.runs.items() if seed not in self.finals]

    @property
    def diverged(self) -> bool:
        return any(run.status == "diverged" for run in self.runs.values())

    def minus(self, other: "Arm") -> Estimate | None:
        """Seed by seed, so that what a seed does to both cancels."""
        return estimate(
            final - other.finals[seed] for seed, final in self.finals.items() if seed in other.finals
        )


@dataclass
class Row:
    name: str
    arm: Arm  # the one that is compared
    rates: list[Arm]  # it, and those that differ from it only in the learning rate


@dataclass
class Comparison:
    metric: str
    maximize: bool
    varied: list[str]
    rows: list[Row]  # the baseline, and then the others from best to worst
    target: float
    left_out: list[Run]  # repeats of a seed, and runs that never began and belong to no arm

    @property
    def baseline(self) -> Row:
        return self.rows[0]

    @property
    def is_tuned(self) -> bool:
        return any(len(row.rates) > 1 for row in self.rows)

    def difference(self, arm: Arm) -> Estimate | None:
        return None if arm is self.baseline.arm else arm.minus(self.baseline.arm)

    def verdict(self, arm: Arm) -> str:
        difference = self.difference(arm)
        if arm is self.baseline.arm:
            return "baseline"
        if arm.diverged:  # the seeds that are left are the lucky ones
            return "diverged"
        if difference is None:
            return "no seed in common" if arm.finals else "no result"
        if difference.margin is None:
            return "one seed: cannot tell"
        if abs(difference.mean) <= difference.margin:
            verdict = "within noise" if difference.margin else "identical"
        else:
            verdict = "better" if (difference.mean > 0) == self.maximize else "worse"
        return verdict + " (incomplete)" * bool(arm.missing or self.baseline.arm.missing)

    def reached(self, arm: Arm) -> list[float]:
        """The tokens to the target, of each finished seed that got there."""
        found = (arm.runs[seed].tokens_to(self.metric, self.target, self.maximize) for seed in arm.finals)
        return [tokens for tokens in found if tokens is not None]

    def tokens_to_target(self, arm: Arm) -> Estimate | None:
        """None unless every finished seed got there: a mean of the faster ones would flatter the arm."""
        reached = self.reached(arm)
        return estimate(reached) if len(reached) == len(arm.finals) else None


def compare(
    runs: Sequence[Run],
    metric: str = "val/nelbo",
    baseline: str | None = None,
    target: float | None = None,
    maximize: bool = False,
) -> Comparison:
    _check_metric(runs, metric)
    keys = factors.varied([run for run in runs if run.records])
    arms, left_out = _arms(runs, keys, metric)
    rows = _rows(arms, maximize)
    first = _named(rows, baseline) if baseline else _central(rows)
    rows.sort(key=lambda row: (row is not first, _rank(row.arm, maximize)))
    if target is None:  # one that each of the baseline's seeds reaches
        target = (min if maximize else max)(first.arm.finals.values())
    return Comparison(metric, maximize, keys, rows, target, left_out)


def best_of(arms: Sequence[Arm], maximize: bool) -> Arm:
    """Two arms are judged on the seeds that both have, so a lucky seed cannot beat a mean over three."""
    sound = [arm for arm in arms if arm.finals and not arm.diverged] or [arm for arm in arms if arm.finals]
    best, *others = sorted(sound or arms, key=lambda arm: (-len(arm.finals), _rank(arm, maximize)))
    for arm in others:
        if gap := arm.minus(best):
            best = arm if (gap.mean > 0 if maximize else gap.mean < 0) else best
        else:
            best = min(best, arm, key=lambda each: _rank(each, maximize))
    return best


def _rank(arm: Arm, maximize: bool) -> tuple[bool, bool, float]:
    result = arm.result
    return result is None, arm.diverged, result.mean * (-1 if maximize else 1) if result else 0


def _check_metric(runs: Sequence[Run], metric: str) -> None:
    finished = [run for run in runs if run.status == "finished"]
    if not finished:
        states = ", ".join(sorted({run.status for run in runs}))
        raise UserError(
            f"None of the {len(runs)} runs has finished ({states}). Run the sweep to its end first."
        )
    if all(run.final(metric) is None for run in finished):
        logged = {name for run in finished for record in run.records for name in record}
        hint = did_you_mean(metric, logged - {metric})
        raise UserError(f"metric={metric} has no final value in any finished run. {hint}")


def _arms(runs: Sequence[Run], keys: list[str], metric: str) -> tuple[list[Arm], list[Run]]:
    arms: dict[Hashable, Arm] = {}
    left_out = []
    # Of two runs with one seed, the one that got further counts.
    for run in sorted(runs, key=lambda run: (run.status != "finished", -len(run.records))):
        settings = factors.settings_of(run, keys)
        arm = arms.get(factors.without(settings), Arm(settings))
        # A run that never began may hold a mistyped setting, which must not become a factor of the study.
        is_stray = not run.records and (not arm.runs or factors.varied([run, *arm.runs.values()]))
        if is_stray or run.seed in arm.runs:
            left_out.append(run)
            continue
        arms[factors.without(settings)] = arm
        arm.runs[run.seed] = run
        if (final := run.final(metric)) is not None:
            arm.finals[run.seed] = final
    return sorted(
        arms.values(), key=lambda arm: [factors.order(arm.settings.get(key)) for key in keys]
    ), left_out


def _rows(arms: list[Arm], maximize: bool) -> list[Row]:
    families = defaultdict(list)
    for arm in arms:
        families[factors.without(arm.settings, RATE)].append(arm)
    if len(families) in (1, len(arms)):  # the rates are themselves what is compared, or none was tuned
        names = factors.names([arm.settings for arm in arms])
        return [Row(name, arm, [arm]) for name, arm in zip(names, arms, strict=True)]
    names = factors.names([dict(family) for family in families])
    return [
        Row(name, best_of(rates, maximize), rates)
        for name, rates in zip(names, families.values(), strict=True)
    ]


def _central(rows: list[Row]) -> Row:
    """The arm nearest to the usual values, and then to train's defaults."""
    centre = factors.usual([row.arm.settings for row in rows])
    defaults = default_settings().items()
    return max(
        (row for row in rows if row.arm.finals),
        key=lambda row: (
            not row.arm.diverged,
            -sum(
                value != centre[key]
                for key, value in row.arm.settings.items()
                if key in centre and key != RATE
            ),
            len(row.arm.settings.items() & defaults),
        ),
    )


def _named(rows: list[Row], baseline: str) -> Row:
    wanted = [part.strip().partition("=") for part in re.split(r",(?=\s*[\w.]+=)", baseline)]

    def fits(row: Row) -> bool:
        run = next(iter(row.arm.runs.values()))
        return all(_same(run.setting(key), value) for key, _, value in wanted)

    found = [row for row in rows if row.name == baseline] or [row for row in rows if fits(row)]
    if len(found) != 1:
        listed = "".join(f"\n  {row.name}" for row in found or rows)
        raise UserError(f"baseline={baseline} fits {len(found) or 'no'} arms. Name one of:{listed}")
    if not found[0].arm.finals:
        raise UserError(f"baseline={baseline} has no finished run. Finish it, or name another.")
    return found[0]


def _same(setting: str | None, typed: str) -> bool:
    return setting == typed or (
        factors.number(typed) is not None and factors.number(setting) == factors.number(typed)
    )
