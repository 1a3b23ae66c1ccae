"""A comparison as Markdown and CSV, with its caveats. Values from users' configs stay plain text in both."""

import csv
import io
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from mdlm.reports.comparison import (
    LR,
    Arm,
    Comparison,
    Estimate,
    as_number,
    best_of,
    describe,
    sort_key,
    usual_values,
    without,
)
from mdlm.reports.runs import Run
from mdlm.sweeps.settings import is_under

HEADER = "<!-- Written by mdlm report. -->"
_VALIDATION_KEYS = ("data", "trainer.seq_len", "trainer.eval_tokens", "trainer.eval_draws")


def results_csv(comparison: Comparison) -> str:
    """Return a line for each arm at each learning rate."""
    lines = []
    for row in comparison.rows:
        for arm in row.by_lr:
            difference = comparison.difference(arm)
            line = {
                "arm": row.name,
                **{key: arm.settings.get(key) for key in comparison.varied},
                "compared": arm is row.arm,
                "metric": comparison.metric,
                "seeds": len(arm.finals),
                "seeds_missing": len(arm.missing),
                **_interval_columns("mean", arm.result),
                **_interval_columns("difference", difference),
                "pairs": difference.count if difference else None,
                "verdict": comparison.verdict(arm),
                "target": comparison.target,
                "seeds_at_target": len(comparison.tokens_by_seed(arm)),
                **_interval_columns("tokens_to_target", comparison.tokens_to_target(arm)),
            }
            lines.append(line)
    return _csv(lines)


def runs_csv(comparison: Comparison) -> str:
    lines = [
        {
            "arm": row.name,
            **{key: arm.settings.get(key) for key in comparison.varied},
            "seed": run.seed,
            "status": run.status,
            "metric": comparison.metric,
            "final": arm.finals.get(run.seed),
            "tokens": run.records[-1].get("tokens") if run.records else None,
            "folder": str(run.folder),
        }
        for row in comparison.rows
        for arm in row.by_lr
        for run in sorted(arm.runs.values(), key=lambda run: sort_key(run.seed))
    ]
    return _csv(lines)


def main_table(comparison: Comparison) -> list[list[str]]:
    """Return the cells of the table of arms, header first."""
    digits = _decimals(comparison)
    target = f"tokens to {comparison.target:,.{digits}f}"
    table = [["arm", "lr", "seeds", comparison.metric, "difference", "verdict", target]]
    for row in comparison.rows:
        arm = row.arm
        lr = arm.settings.get(LR, "") if arm.finals else ""
        seeds = f"{len(arm.finals)} of {len(arm.runs)}" if arm.missing else str(len(arm.finals))
        result = _format(arm.result, digits)
        difference = _format(comparison.difference(arm), digits, sign="+")
        verdict = comparison.verdict(arm)
        table.append([row.name, lr, seeds, result, difference, verdict, _tokens(comparison, arm)])
    return table if comparison.is_tuned else [[name, *rest] for name, _, *rest in table]


def markdown(comparison: Comparison, plots: Iterable[str]) -> str:
    about = f"Varied: {', '.join(comparison.varied) or 'only the seed'}. "
    usual = usual_values([row.arm.settings for row in comparison.rows])
    if comparison.is_tuned:
        usual.pop(LR, None)
        about += "Each arm is at the best learning rate that it tried, chosen on these same runs. "
    if usual:
        about += f"Where a name does not say otherwise: {describe(usual)}. "
    about += (
        f"{'Higher' if comparison.maximize else 'Lower'} is better. Each figure is a mean over seeds ± its 95% "
        f"interval (Student's t). A difference is from {comparison.baseline.name}, seed by seed, and is within "
        "noise if its interval holds 0. The intervals are not widened for the number of comparisons."
    )
    parts = [
        HEADER,
        f"# {_escape(comparison.metric)} by arm",
        _escape(about),
        _table(main_table(comparison)),
    ]
    if notes := caveats(comparison):
        parts.append("\n".join(f"- {_escape(note)}" for note in notes))
    if comparison.is_tuned:
        parts += ["## By learning rate", _table(_lr_table(comparison))]
    parts += ["## For a paper", "The table in [LaTeX](table.tex)."]
    parts += [f"![{name}]({name}.png)\n\n[PDF]({name}.pdf), [SVG]({name}.svg)" for name in plots]
    return "\n\n".join(parts) + "\n"


def caveats(comparison: Comparison) -> list[str]:
    return [*_grid_edges(comparison), *_missing_runs(comparison), *_weaknesses(comparison)]


def _grid_edges(comparison: Comparison) -> Iterator[str]:
    for row in comparison.rows:
        if edge := _edge(row.by_lr, LR, comparison.maximize):
            yield f"For {row.name}, the best {edge}"
    usual = usual_values([row.arm.settings for row in comparison.rows])
    for key in comparison.varied:
        searches = defaultdict(list)
        for row in comparison.rows:
            searches[without(row.arm.settings, key, LR)].append(row.arm)
        fewest = 2 if key == LR else 3  # two values of any other key are a choice, not a search
        for others, arms in searches.items():
            if len(arms) >= fewest and (edge := _edge(arms, key, comparison.maximize)):
                where = describe({name: value for name, value in others if usual.get(name) != value})
                yield f"For {where}, the best {edge}" if where else f"The best {edge}"


def _edge(arms: list[Arm], key: str, maximize: bool) -> str | None:
    tried = [arm for arm in arms if arm.finals or arm.diverged]
    values = {value for arm in tried if (value := as_number(arm.settings.get(key))) is not None}
    if len(values) < 2 or not any(arm.finals for arm in tried):
        return None
    best = best_of(tried, maximize).settings.get(key)
    value = as_number(best)
    if not value or min(values) < value < max(values):  # nothing lies below zero
        return None
    side = "lower" if value == min(values) else "higher"
    return f"{key}, {best}, lies at the edge of the grid. A {side} one may be better."


def _missing_runs(comparison: Comparison) -> Iterator[str]:
    for row in comparison.rows:
        for arm in row.by_lr:
            if arm.missing:
                name = f"{row.name} at {LR}={arm.settings[LR]}" if len(row.by_lr) > 1 else row.name
                seeds = ", ".join(
                    f"seed {run.seed} ({'no value' if run.status == 'finished' else run.status})"
                    for run in arm.missing
                )
                effect = " The mean is of the rest, and may flatter it." if arm.finals else ""
                yield f"{name} lacks {seeds}.{effect}"
    for run in comparison.left_out:
        why = "repeats another run's settings and seed" if run.records else f"logged nothing ({run.status})"
        yield f"{run.folder} {why}, and is left out."


def _weaknesses(comparison: Comparison) -> Iterator[str]:
    rows = [row for row in comparison.rows if row.arm.finals]
    if single := [row.name for row in rows if len(row.arm.finals) == 1]:
        which = "" if len(single) == len(rows) else f" ({'; '.join(single)})"
        yield f"One seed gives no interval{which}. Add more, as in seed=0,1,2."
    if comparison.is_tuned and (untuned := [row.name for row in comparison.rows if len(row.by_lr) == 1]):
        yield f"Only one learning rate was tried for {'; '.join(untuned)}."
    if len({frozenset(row.arm.finals) for row in rows}) > 1:
        yield "The arms have different seeds. Trust the differences, which use only shared ones, over the means."
    if changed := [key for key in comparison.varied if is_under(key, _VALIDATION_KEYS)]:
        yield f"The arms differ in {', '.join(changed)}, so they may not be validated on the same tokens."
    if any(_starts_at_target(comparison, run) for row in rows for run in row.arm.runs.values()):
        yield (
            "Some runs were at the target when first measured, so their tokens to it are an upper bound. "
            "Set another target, or lower trainer.eval_every."
        )


def _starts_at_target(comparison: Comparison, run: Run) -> bool:
    tokens = run.tokens_to(comparison.metric, comparison.target, comparison.maximize)
    return tokens is not None and tokens == run.curve(comparison.metric)[0].tokens


def _lr_table(comparison: Comparison) -> list[list[str]]:
    rows = [row for row in comparison.rows if len(row.by_lr) > 1]
    cells: dict[str, list[str]] = defaultdict(lambda: [""] * len(rows))  # by learning rate
    for column, row in enumerate(rows):
        for arm in row.by_lr:
            cell = _format(arm.result, _decimals(comparison))
            if arm.missing:
                why = "diverged" if arm.diverged else "missing"
                cell += f" ({len(arm.missing)} of {len(arm.runs)} {why})"
            cells[arm.settings[LR]][column] = cell.strip()
    return [[LR, *(row.name for row in rows)], *([lr, *cells[lr]] for lr in sorted(cells, key=sort_key))]


def _decimals(comparison: Comparison) -> int:
    """Return the decimals that give the baseline's value five significant figures."""
    size = max(map(abs, comparison.baseline.arm.finals.values()))
    return max(0, 4 - math.floor(math.log10(size or 1)))


def _format(value: Estimate | None, digits: int, sign: str = "") -> str:
    if value is None:
        return ""
    mean = f"{value.mean:{sign},.{digits}f}"
    return mean if value.margin is None else f"{mean} ± {value.margin:,.{digits}f}"


def _tokens(comparison: Comparison, arm: Arm) -> str:
    if tokens := comparison.tokens_to_target(arm):
        power = min(4, int(math.log10(max(tokens.mean, 1)) // 3))
        suffix = ("", "k", "M", "B", "T")[power]
        counts = [tokens.mean] if tokens.margin is None else [tokens.mean, tokens.margin]
        return " ± ".join(f"{count / 1000**power:.{2 if power else 0}f}{suffix}" for count in counts)
    if reached := comparison.tokens_by_seed(arm):
        return f"{len(reached)} of {len(arm.finals)} seeds"
    return "not reached" if arm.finals else ""


def _interval_columns(name: str, value: Estimate | None) -> dict[str, float | None]:
    if value is None or value.margin is None:
        return {name: value.mean if value else None, f"{name}_low": None, f"{name}_high": None}
    return {
        name: value.mean,
        f"{name}_low": value.mean - value.margin,
        f"{name}_high": value.mean + value.margin,
    }


def _csv(lines: list[dict[str, Any]]) -> str:
    def quote_formula(cell: Any) -> Any:  # which a spreadsheet would run
        is_formula = isinstance(cell, str) and re.match(r"\s*[=+\-@]", cell) and as_number(cell) is None
        return f"'{cell}" if is_formula else cell

    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(quote_formula, lines[0]))
    writer.writerows(map(quote_formula, line.values()) for line in lines)
    return text.getvalue()


def _table(cells: list[list[str]]) -> str:
    header, *body = ("| " + " | ".join(map(_escape, line)) + " |" for line in cells)
    return "\n".join([header, "|" + "---|" * len(cells[0]), *body])


def _escape(text: str) -> str:
    """Escape Markdown. An underscore between two letters or digits is no markup, and is left readable."""
    return re.sub(r"[\\`*\[\]<>|&$~#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", re.sub(r"[\r\n]+", " ", text))
