"""What a reader should know before believing the table."""

from collections import defaultdict
from collections.abc import Iterator

from mdlm.reports import factors
from mdlm.reports.comparison import RATE, Arm, Comparison, best_of
from mdlm.sweeps.settings import is_under

_YARDSTICK = ("data", "trainer.seq_len", "trainer.eval_tokens", "trainer.eval_draws")


def caveats(comparison: Comparison) -> list[str]:
    return [*_edges(comparison), *_gaps(comparison), *_limits(comparison)]


def _edges(comparison: Comparison) -> Iterator[str]:
    for row in comparison.rows:
        if edge := _edge(row.rates, RATE, comparison.maximize):
            yield f"For {row.name}, the best {edge}"
    for key in comparison.varied:
        lines = defaultdict(list)
        for row in comparison.rows:
            lines[factors.without(row.arm.settings, key, RATE)].append(row.arm)
        for others, arms in lines.items():
            # Two values are a choice between them, not a search; except of the rate.
            if len(arms) > (key != RATE) + 1 and (edge := _edge(arms, key, comparison.maximize)):
                centre = factors.usual([row.arm.settings for row in comparison.rows])
                where = factors.spelled({name: value for name, value in others if centre.get(name) != value})
                yield f"For {where}, the best {edge}" if where else f"The best {edge}"


def _edge(arms: list[Arm], key: str, maximize: bool) -> str | None:
    tried = [arm for arm in arms if arm.finals or arm.diverged]
    values = {value for arm in tried if (value := factors.number(arm.settings.get(key))) is not None}
    if len(values) < 2 or not any(arm.finals for arm in tried):
        return None
    best = best_of(tried, maximize).settings.get(key)
    side = {min(values): "lower", max(values): "higher"}.get(factors.number(best) or 0.0)
    if side is None or not factors.number(best):  # nothing lies below zero
        return None
    return f"{key}, {best}, lies at the edge of the grid. A {side} one may be better."


def _gaps(comparison: Comparison) -> Iterator[str]:
    for row in comparison.rows:
        for arm in row.rates:
            name = f"{row.name} at {RATE}={arm.settings[RATE]}" if len(row.rates) > 1 else row.name
            if arm.missing:
                states = {
                    run.seed: "no value" if run.status == "finished" else run.status for run in arm.missing
                }
                listed = ", ".join(f"seed {seed} ({state})" for seed, state in states.items())
                effect = " The mean is of the rest, and may flatter it." if arm.finals else ""
                yield f"{name} lacks {listed}.{effect}"
    for run in comparison.left_out:
        why = "repeats another run's settings and seed" if run.records else f"logged nothing ({run.status})"
        yield f"{run.folder} {why}, and is left out."


def _limits(comparison: Comparison) -> Iterator[str]:
    arms = [row.arm for row in comparison.rows if row.arm.finals]
    if lone := [row.name for row in comparison.rows if len(row.arm.finals) == 1]:
        which = "" if len(lone) == len(arms) else f" ({'; '.join(lone)})"
        yield f"One seed gives no interval{which}. Add more, as in seed=0,1,2."
    if comparison.is_tuned and (untuned := [row.name for row in comparison.rows if len(row.rates) == 1]):
        yield f"Only one learning rate was tried for {'; '.join(untuned)}."
    if len({frozenset(arm.finals) for arm in arms}) > 1:
        yield "The arms have different seeds. Trust the differences, which use only shared ones, over the means."
    if changed := [key for key in comparison.varied if is_under(key, _YARDSTICK)]:
        yield f"The arms differ in {', '.join(changed)}, so they may not be validated on the same tokens."
    early = [
        row.name
        for row in comparison.rows
        for run in row.arm.runs.values()
        if (curve := run.curve(comparison.metric))
        and run.tokens_to(comparison.metric, comparison.target, comparison.maximize) == curve[0][0]
    ]
    if early:
        yield (
            "Some runs were at the target when first measured, so their tokens to it are an upper bound. "
            "Set another target, or lower trainer.eval_every."
        )
