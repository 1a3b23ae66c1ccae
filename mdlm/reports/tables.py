"""A comparison as CSV and as Markdown. Values come from users' configs, and stay text in both."""

import csv
import io
import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

from mdlm.reports import factors
from mdlm.reports.caveats import caveats
from mdlm.reports.comparison import RATE, Arm, Comparison
from mdlm.reports.intervals import Estimate


def results_csv(comparison: Comparison) -> str:
    """A line for each arm at each learning rate."""
    lines = []
    for row in comparison.rows:
        for arm in row.rates:
            line = _line(comparison, row.name, arm) | {"compared": arm is row.arm}
            line |= {"metric": comparison.metric, "seeds": len(arm.finals), "seeds_missing": len(arm.missing)}
            line |= _columns("mean", arm.result) | _columns(
                "difference", difference := comparison.difference(arm)
            )
            line |= {"pairs": difference and difference.count, "verdict": comparison.verdict(arm)}
            line |= {"target": comparison.target, "seeds_at_target": len(comparison.reached(arm))}
            lines.append(line | _columns("tokens_to_target", comparison.tokens_to_target(arm)))
    return _csv(lines)


def runs_csv(comparison: Comparison) -> str:
    return _csv(
        [
            _line(comparison, row.name, arm)
            | {"seed": seed, "status": run.status, "metric": comparison.metric, "final": arm.finals.get(seed)}
            | {"tokens": run.records[-1].get("tokens") if run.records else None, "folder": str(run.folder)}
            for row in comparison.rows
            for arm in row.rates
            for seed, run in sorted(arm.runs.items(), key=lambda item: factors.order(item[0]))
        ]
    )


def headline(comparison: Comparison) -> list[list[str]]:
    """The main table, header first."""
    tuned, digits = comparison.is_tuned, _digits(comparison)
    header = ["arm", *["lr"] * tuned, "seeds", comparison.metric, "difference", "verdict"]
    table = [[*header, f"tokens to {comparison.target:,.{digits}f}"]]
    for row in comparison.rows:
        arm = row.arm
        seeds = f"{len(arm.finals)} of {len(arm.runs)}" if arm.missing else str(len(arm.finals))
        rate = arm.settings.get(RATE, "") if arm.finals else ""
        figures = [_spelled(arm.result, digits), _spelled(comparison.difference(arm), digits, "+")]
        table.append(
            [row.name, *[rate] * tuned, seeds, *figures, comparison.verdict(arm), _tokens(comparison, arm)]
        )
    return table


def markdown(comparison: Comparison, plots: Iterable[str]) -> str:
    rows, sense = comparison.rows, "Higher" if comparison.maximize else "Lower"
    about = [f"Varied: {', '.join(comparison.varied) or 'only the seed'}."]
    centre = factors.usual([row.arm.settings for row in rows])
    if centre := {key: centre[key] for key in centre if key != RATE or not comparison.is_tuned}:
        about.append(f"Where a name does not say otherwise: {factors.spelled(centre)}.")
    about.append(
        f"{sense} is better. Each figure is a mean over seeds ± its 95% interval (Student's t). "
        f"A difference is from {comparison.baseline.name}, seed by seed, and is within noise if its interval holds 0. "
        "The intervals are not widened for the number of comparisons."
    )
    if comparison.is_tuned:
        about.append("Each arm is at the best learning rate that it tried, chosen on these same runs.")
    parts = [
        f"# {_escaped(comparison.metric)} by arm",
        _escaped(" ".join(about)),
        _table(headline(comparison)),
    ]
    if notes := caveats(comparison):
        parts.append("\n".join(f"- {_escaped(note)}" for note in notes))
    if comparison.is_tuned:
        parts += ["## By learning rate", _table(_by_rate(comparison))]
    parts += ["## Plots", *(f"![{name.removesuffix('.png')}]({name})" for name in plots)]
    return "\n\n".join(parts) + "\n"


def _by_rate(comparison: Comparison) -> list[list[str]]:
    rows, digits = [row for row in comparison.rows if len(row.rates) > 1], _digits(comparison)
    table = [[RATE, *(row.name for row in rows)]]
    for rate in sorted({arm.settings[RATE] for row in rows for arm in row.rates}, key=factors.order):
        table.append([rate])
        for row in rows:
            arm = next((arm for arm in row.rates if arm.settings[RATE] == rate), Arm({}))
            lost = f"({len(arm.missing)} of {len(arm.runs)} {'diverged' if arm.diverged else 'missing'})"
            table[-1].append(f"{_spelled(arm.result, digits)} {lost * bool(arm.missing)}".strip())
    return table


def _digits(comparison: Comparison) -> int:
    """Decimals for five figures of the baseline's value."""
    size = max(map(abs, comparison.baseline.arm.finals.values()))
    return max(0, 4 - math.floor(math.log10(size or 1)))


def _spelled(value: Estimate | None, digits: int, sign: str = "") -> str:
    if value is None:
        return ""
    return f"{value.mean:{sign},.{digits}f}" + (
        "" if value.margin is None else f" ± {value.margin:,.{digits}f}"
    )


def _tokens(comparison: Comparison, arm: Arm) -> str:
    tokens, reached = comparison.tokens_to_target(arm), len(comparison.reached(arm))
    if tokens is None:
        return f"{reached} of {len(arm.finals)} seeds" if reached else "not reached" * bool(arm.finals)
    power = min(4, int(math.log10(max(tokens.mean, 1)) // 3))
    numbers = [
        f"{each / 1000**power:.{2 if power else 0}f}{' kMBT'[power]}".strip()
        for each in (tokens.mean, tokens.margin or 0)
    ]
    return numbers[0] if tokens.margin is None else " ± ".join(numbers)


def _line(comparison: Comparison, name: str, arm: Arm) -> dict[str, Any]:
    return {"arm": name} | {key: arm.settings.get(key) for key in comparison.varied}


def _columns(name: str, value: Estimate | None) -> dict[str, float | None]:
    columns = {name: value.mean if value else None, f"{name}_low": None, f"{name}_high": None}
    if value and value.margin is not None:
        columns |= {f"{name}_low": value.mean - value.margin, f"{name}_high": value.mean + value.margin}
    return columns


def _csv(lines: Sequence[dict[str, Any]]) -> str:
    def inert(cell: Any) -> Any:  # a spreadsheet would run it as a formula
        is_formula = isinstance(cell, str) and re.match(r"\s*[=+\-@]", cell) and factors.number(cell) is None
        return f"'{cell}" if is_formula else cell

    text = io.StringIO()
    csv.writer(text).writerows(map(inert, cells) for cells in (lines[0], *(line.values() for line in lines)))
    return text.getvalue()


def _table(cells: list[list[str]]) -> str:
    header, *body = ("| " + " | ".join(map(_escaped, line)) + " |" for line in cells)
    return "\n".join([header, "|" + "---|" * len(cells[0]), *body])


def _escaped(text: str) -> str:
    """An underscore between two letters or digits is no markup, and is left readable."""
    return re.sub(r"[\\`*\[\]<>|&$~#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", re.sub(r"[\r\n]+", " ", text))
