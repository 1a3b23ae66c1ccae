"""A comparison's figures. An arm has one colour in all of them."""

import math
import textwrap
from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator, NullFormatter

from mdlm.reports import factors
from mdlm.reports.comparison import RATE, Arm, Comparison, Row
from mdlm.reports.intervals import estimate

_MAX_POINTS = 200


def figures(comparison: Comparison) -> Iterator[tuple[str, Figure]]:
    yield "final.png", final(comparison)
    if any(_curves(row.arm, comparison.metric) for row in comparison.rows):
        yield "curves.png", curves(comparison)
    if _rate_lines(comparison):
        yield "learning_rate.png", learning_rate(comparison)


def final(comparison: Comparison) -> Figure:
    """Each arm's result and its difference from the baseline. The small dots are seeds."""
    rows, base = comparison.rows, comparison.baseline.arm
    labels = [_label(comparison, row) for row in rows]
    height = 1.3 + len(rows) * (0.2 + 0.16 * max(label.count("\n") + 1 for label in labels))
    figure = Figure(figsize=(11, height), layout="constrained")
    results, differences = figure.subplots(1, 2, sharey=True)
    for index, row in enumerate(rows):
        arm, colour = row.arm, _style(index)["color"]
        gaps = [arm.finals[seed] - base.finals[seed] for seed in arm.finals if seed in base.finals and index]
        for axes, values in ((results, list(arm.finals.values())), (differences, gaps)):
            if value := estimate(values):
                axes.plot(values, [index + 0.22] * len(values), ".", color=colour, alpha=0.5, markersize=5)
                face = "white" if arm.missing else colour
                axes.errorbar(
                    value.mean, index, xerr=value.margin, fmt="o", color=colour, mfc=face, capsize=3
                )
    differences.axvline(0, color="0.3", linewidth=0.8)
    results.set_yticks(range(len(rows)), labels)
    results.set(ylim=(len(rows) - 0.4, -0.6), xlabel=f"final {_plain(comparison.metric)}, with 95% interval")
    differences.set_xlabel("difference from the baseline, paired by seed")
    verdicts = differences.secondary_yaxis("right")
    verdicts.set_yticks(range(len(rows)), [comparison.verdict(row.arm) for row in rows])
    verdicts.tick_params(length=0)
    verdicts.spines[:].set_visible(False)
    for axes in (results, differences):
        axes.xaxis.set_major_locator(MaxNLocator(5))
        axes.ticklabel_format(axis="x", useOffset=False)
        axes.tick_params(axis="y", length=0)
    return _tidied(figure)


def curves(comparison: Comparison) -> Figure:
    """Against tokens, against time, and as the paired difference, which shows what the first two hide."""
    figure, metric = Figure(figsize=(13, 4.2), layout="constrained"), comparison.metric
    by_tokens, by_time, paired = figure.subplots(1, 3)
    by_time.sharey(by_tokens)
    base, shown = _curves(comparison.baseline.arm, metric), {}
    for index, row in enumerate(comparison.rows):
        if not (seeds := _curves(row.arm, metric)):
            continue
        style = shown[_label(comparison, row)] = _style(index)
        tokens = _shared_tokens(list(seeds.values()))
        seconds, values = ([np.interp(tokens, c[0], c[column]) for c in seeds.values()] for column in (1, 2))
        _band(by_tokens, tokens, values, style)
        _band(by_time, np.mean(seconds, axis=0), values, style)
        if index and (pairs := [(seeds[seed], base[seed]) for seed in seeds if seed in base]):
            tokens = _shared_tokens([curve for pair in pairs for curve in pair])
            gaps = [
                np.interp(tokens, own[0], own[2]) - np.interp(tokens, its[0], its[2]) for own, its in pairs
            ]
            _band(paired, tokens, gaps, style)
    for axes in (by_tokens, by_time):
        axes.axhline(comparison.target, color="0.3", linewidth=0.8, linestyle=":")
    shown["target"] = {"color": "0.3", "linewidth": 0.8, "linestyle": ":"}
    paired.axhline(0, **_style(0))
    by_tokens.set(xlabel="tokens", ylabel=f"{_plain(metric)}, with 95% interval")
    by_time.set(xlabel="seconds in training steps")
    paired.set(xlabel="tokens", ylabel="difference from the baseline")
    for axes in (by_tokens, paired):
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.xaxis.set_major_locator(MaxNLocator(5))
    return _tidied(figure, shown)


def learning_rate(comparison: Comparison) -> Figure:
    """A cross at the top is a rate at which a seed diverged."""
    figure, shown = Figure(figsize=(8, 4.4), layout="constrained"), {}
    tried: set[float] = set()
    axes = figure.subplots()
    for place, (name, style, arms) in enumerate(_rate_lines(comparison)):
        shown[_plain(name)] = style
        rates, results = [float(arm.settings[RATE]) for arm in arms], [arm.result for arm in arms]
        tried.update(rates)
        axes.plot(rates, [result.mean if result else math.nan for result in results], **style)
        for rate, result, arm in zip(rates, results, arms, strict=True):
            colour = style["color"]
            if result:
                face = "white" if arm.missing else colour
                axes.errorbar(
                    rate, result.mean, result.margin, fmt="o", color=colour, mfc=face, capsize=3, ms=5
                )
            if arm.diverged:
                shown["diverged"] = {"color": "0.3", "marker": "x", "linestyle": ""}
                axes.plot(rate, 0.97 - 0.035 * place, "x", color=colour, transform=axes.get_xaxis_transform())
                axes.update_datalim([(rate, 0)], updatey=False)
    axes.margins(y=0.1)
    axes.set(xscale="log", xlabel=RATE, ylabel=f"final {_plain(comparison.metric)}, with 95% interval")
    gaps = np.diff(np.log(sorted(tried)))
    if gaps.min() > gaps.sum() / 12:  # the rates that were tried, if their labels have room
        axes.set_xticks(sorted(tried), [f"{rate:.3g}" for rate in sorted(tried)])
        axes.xaxis.set_minor_formatter(NullFormatter())
    shown = dict(sorted(shown.items(), key=lambda item: item[0] == "diverged"))
    return _tidied(figure, shown)


def _rate_lines(comparison: Comparison) -> list[tuple[str, dict[str, Any], list[Arm]]]:
    families = [(row.name, row.rates) for row in comparison.rows]
    if comparison.varied == [RATE]:
        families = [("all arms", [row.arm for row in comparison.rows])]
    lines = []
    for index, (name, arms) in enumerate(families):
        placed = [arm for arm in arms if (factors.number(arm.settings.get(RATE)) or 0) > 0]  # on a log axis
        if len(placed) > 1:
            lines.append((name, _style(index), sorted(placed, key=lambda arm: float(arm.settings[RATE]))))
    return lines


def _curves(arm: Arm, metric: str) -> dict[str, np.ndarray]:
    """By finished seed: (3, points), of tokens, seconds and values."""
    return {seed: np.array(curve).T for seed in arm.finals if (curve := arm.runs[seed].curve(metric))}


def _shared_tokens(curves: list[np.ndarray]) -> np.ndarray:
    """Where the first was measured, within the range of all."""
    tokens = curves[0][0]
    tokens = tokens[(tokens >= max(c[0, 0] for c in curves)) & (tokens <= min(c[0, -1] for c in curves))]
    return tokens[:: -math.ceil(len(tokens) / _MAX_POINTS) or -1][::-1]


def _band(axes: Axes, x: np.ndarray, seeds: list[np.ndarray], style: dict[str, Any]) -> None:
    points = [point for column in np.transpose(seeds) if (point := estimate(column.tolist()))]
    mean, margin = np.array([p.mean for p in points]), np.array([p.margin or 0 for p in points])
    if len(points) == 1:
        axes.errorbar(x, mean, margin, fmt="o", color=style["color"], capsize=3)
    else:
        axes.plot(x, mean, **style)
        axes.fill_between(x, mean - margin, mean + margin, color=style["color"], alpha=0.13, linewidth=0)


def _style(index: int) -> dict[str, Any]:
    return {"color": colormaps["tab10"](index % 10), "linestyle": ("-", "--", "-.")[index // 10 % 3]}


def _label(comparison: Comparison, row: Row) -> str:
    rate = (
        f" (lr\N{NO-BREAK SPACE}{row.arm.settings.get(RATE)})"
        if comparison.is_tuned and row.arm.finals
        else ""
    )
    return _plain(row.name + rate)


def _plain(text: str) -> str:
    """Matplotlib reads what lies between two dollar signs as a formula."""
    return textwrap.fill(text, 44).replace("$", r"\$")


def _tidied(figure: Figure, legend: dict[str, dict[str, Any]] | None = None) -> Figure:
    for axes in figure.axes:
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    if legend:
        handles = [Line2D([], [], **style) for style in legend.values()]
        widest = max(len(line) for label in legend for line in label.splitlines())
        columns = min(len(legend), int(figure.get_figwidth() / (0.8 + 0.075 * widest)) or 1)
        figure.legend(
            handles, list(legend), loc="outside lower center", ncols=columns, frameon=False, fontsize=9
        )
        lines = sum(label.count("\n") + 1 for label in legend)
        figure.set_figheight(figure.get_figheight() + 0.2 * math.ceil(lines / columns))
    return figure
