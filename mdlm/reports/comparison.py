"""Arms side by side: each at its best learning rate, and paired by seed with a baseline."""

import math
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field

from scipy.special import stdtrit

from mdlm.core.metrics import HIGHER_IS_BETTER, goal_of
from mdlm.errors import UserError, did_you_mean
from mdlm.reports.runs import Run, default_settings, varied_keys

LR = "optimizer.lr"
Settings = dict[str, str]


@dataclass(frozen=True)
class Estimate:
    mean: float
    margin: float | None  # half the width of the 95% interval; one value gives none
    count: int


def estimate(values: Iterable[float]) -> Estimate | None:
    """Return the mean with Student's t interval, or None for no values."""
    sample = list(values)
    count = len(sample)
    if count < 2:
        return Estimate(sample[0], None, 1) if sample else None
    stderr = statistics.stdev(sample) / math.sqrt(count)
    return Estimate(statistics.fmean(sample), float(stdtrit(count - 1, 0.975)) * stderr, count)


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

    def paired_differences(self, other: "Arm") -> list[float]:
        return [final - other.finals[seed] for seed, final in self.finals.items() if seed in other.finals]


@dataclass
class Row:
    name: str
    arm: Arm  # the one that is compared
    by_lr: list[Arm]  # it, and those that differ from it only in the learning rate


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
        return any(len(row.by_lr) > 1 for row in self.rows)

    def difference(self, arm: Arm) -> Estimate | None:
        return None if arm is self.baseline.arm else estimate(arm.paired_differences(self.baseline.arm))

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
        return f"{verdict} (incomplete)" if arm.missing or self.baseline.arm.missing else verdict

    def tokens_by_seed(self, arm: Arm) -> list[float]:
        """Return the tokens to the target, for each finished seed that reached it."""
        found = (arm.runs[seed].tokens_to(self.metric, self.target, self.maximize) for seed in arm.finals)
        return [tokens for tokens in found if tokens is not None]

    def tokens_to_target(self, arm: Arm) -> Estimate | None:
        """Return their mean only if every finished seed got there, since the faster ones would flatter the arm."""
        tokens = self.tokens_by_seed(arm)
        return estimate(tokens) if len(tokens) == len(arm.finals) else None


def compare(
    runs: Sequence[Run],
    metric: str | None = None,
    baseline: str | None = None,
    target: float | None = None,
    maximize: bool | None = None,
) -> Comparison:
    metric = metric or goal_of(record for run in runs for record in run.records)
    maximize = metric in HIGHER_IS_BETTER if maximize is None else maximize
    _check_metric(runs, metric)
    keys = varied_keys([run for run in runs if run.records])
    arms, left_out = _group_by_arm(runs, keys, metric)
    rows = _group_by_row(arms, maximize)
    first = _named_baseline(rows, baseline) if baseline else _default_baseline(rows)
    rows.sort(key=lambda row: (row is not first, _rank(row.arm, maximize)))
    if target is None:  # one that each of the baseline's seeds reaches
        finals = first.arm.finals.values()
        target = min(finals) if maximize else max(finals)
    return Comparison(metric, maximize, keys, rows, target, left_out)


def best_of(arms: Sequence[Arm], maximize: bool) -> Arm:
    """Judge each pair of arms on the seeds that both have, so that one lucky seed cannot beat a mean over three."""
    healthy = [arm for arm in arms if arm.finals and not arm.diverged] or [arm for arm in arms if arm.finals]
    best, *others = sorted(healthy or arms, key=lambda arm: (-len(arm.finals), _rank(arm, maximize)))
    for arm in others:
        if differences := arm.paired_differences(best):
            is_better = sum(differences) > 0 if maximize else sum(differences) < 0
        else:
            is_better = _rank(arm, maximize) < _rank(best, maximize)
        if is_better:
            best = arm
    return best


def usual_values(arms: Sequence[Settings]) -> Settings:
    """Return the values that most arms share: the centre of a one-factor-at-a-time study. A full grid has none."""
    usual = {}
    for key in dict.fromkeys(key for arm in arms for key in arm):
        (value, count), *others = Counter(arm[key] for arm in arms if key in arm).most_common(2)
        if others and count > others[0][1]:
            usual[key] = value
    return usual


def describe(settings: Settings) -> str:
    return ", ".join(f"{key}={value}" for key, value in settings.items())


def without(settings: Settings, *keys: str) -> tuple[tuple[str, str], ...]:
    """Return the other settings, in a form that can be a dict's key."""
    return tuple((key, value) for key, value in settings.items() if key not in keys)


def as_number(text: str | None) -> float | None:
    try:
        return value if math.isfinite(value := float(text or "")) else None
    except ValueError:
        return None


def sort_key(text: str | None) -> tuple[float, str]:
    """Sort numbers by size, before words."""
    number = as_number(text)
    return math.inf if number is None else number, text or ""


def _rank(arm: Arm, maximize: bool) -> tuple[bool, bool, float]:
    mean = arm.result.mean if arm.result else 0
    return not arm.finals, arm.diverged, -mean if maximize else mean


def _check_metric(runs: Sequence[Run], metric: str) -> None:
    finished = [run for run in runs if run.status == "finished"]
    if not finished:
        statuses = ", ".join(sorted({run.status for run in runs}))
        raise UserError(f"None of the {len(runs)} runs has finished ({statuses}). Run the sweep to its end.")
    if all(run.final(metric) is None for run in finished):
        logged = {name for run in finished for record in run.records for name in record}
        hint = did_you_mean(metric, logged - {metric})
        raise UserError(f"metric={metric} has no final value in any finished run. {hint}")


def _group_by_arm(runs: Sequence[Run], keys: list[str], metric: str) -> tuple[list[Arm], list[Run]]:
    arms: dict[Hashable, Arm] = {}
    left_out = []
    # Of two runs with one seed, the one that got further counts.
    for run in sorted(runs, key=lambda run: (run.status != "finished", -len(run.records))):
        settings = {key: value for key in keys if (value := run.setting(key)) is not None}
        arm = arms.get(without(settings), Arm(settings))
        # A run that never began may hold a mistyped setting, which must not become a factor of the study.
        is_stray = not run.records and (not arm.runs or varied_keys([run, *arm.runs.values()]))
        if is_stray or run.seed in arm.runs:
            left_out.append(run)
            continue
        arms[without(settings)] = arm
        arm.runs[run.seed] = run
        if (final := run.final(metric)) is not None:
            arm.finals[run.seed] = final
    return sorted(arms.values(), key=lambda arm: [sort_key(arm.settings.get(key)) for key in keys]), left_out


def _group_by_row(arms: list[Arm], maximize: bool) -> list[Row]:
    families: dict[tuple[tuple[str, str], ...], list[Arm]] = defaultdict(list)
    for arm in arms:
        families[without(arm.settings, LR)].append(arm)
    if len(families) in (1, len(arms)):  # the learning rate is itself what is compared, or was not tuned
        families = {without(arm.settings): [arm] for arm in arms}
    names = _short_names([dict(settings) for settings in families])
    return [
        Row(name, best_of(by_lr, maximize), by_lr)
        for name, by_lr in zip(names, families.values(), strict=True)
    ]


def _short_names(arms: Sequence[Settings]) -> list[str]:
    """Name each arm by where it leaves the usual values, or else by its groups' options."""
    usual = usual_values(arms)
    names = []
    for arm in arms:
        unusual = {key: value for key, value in arm.items() if value != usual.get(key)}
        options = {key: value for key, value in arm.items() if "." not in key}
        names.append(describe(unusual or options) or "base")
    return names if len(set(names)) == len(arms) else [describe(arm) or "base" for arm in arms]


def _default_baseline(rows: list[Row]) -> Row:
    """Pick the arm nearest to the usual values, and then to train's defaults."""
    usual = usual_values([row.arm.settings for row in rows])

    def distance(row: Row) -> tuple[bool, int, int]:
        unusual = sum(value != usual.get(key, value) for key, value in without(row.arm.settings, LR))
        return row.arm.diverged, unusual, -len(row.arm.settings.items() & default_settings().items())

    return min((row for row in rows if row.arm.finals), key=distance)


def _named_baseline(rows: list[Row], baseline: str) -> Row:
    wanted = [part.strip().partition("=") for part in re.split(r",(?=\s*[\w.]+=)", baseline)]

    def normalised(text: str | None) -> float | str | None:
        return text if as_number(text) is None else as_number(text)

    def fits(row: Row) -> bool:
        run = next(iter(row.arm.runs.values()))
        return all(normalised(run.setting(key)) == normalised(value) for key, _, value in wanted)

    found = [row for row in rows if row.name == baseline] or list(filter(fits, rows))
    if len(found) != 1:
        listed = "".join(f"\n  {row.name}" for row in found or rows)
        raise UserError(f"baseline={baseline} fits {len(found) or 'no'} arms. Name one of:{listed}")
    if not found[0].arm.finals:
        raise UserError(f"baseline={baseline} has no finished run. Finish it, or name another.")
    return found[0]
