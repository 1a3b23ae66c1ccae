"""A comparison's figures. An arm has the same colour in all of them."""

import math
import textwrap
from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from mdlm.reports.comparison import LR, Arm, Comparison, Row, as_number, estimate

_MAX_POINTS = 200


def figures(comparison: Comparison) -> Iterator[tuple[str, Figure]]:
    yield "final.png", final(comparison)
    if any(_curves(row.arm, comparison.metric) for row in comparison.rows):
        yield "curves.png", curves(comparison)
    if any(_lr_lines(comparison).values()):
        yield "learning_rate.png", learning_rate(comparison)


def final(comparison: Comparison) -> Figure:
    """Plot each arm's final value and its difference from the baseline. The small dots are seeds."""
    rows = comparison.rows
    labels = [_label(comparison, row) for row in rows]
    row_height = 0.36 + 0.16 * max(label.count("\n") for label in labels)
    figure = Figure(figsize=(11, 1.3 + len(rows) * row_height), layout="constrained")
    results, differences = figure.subplots(1, 2, sharey=True)
    for index, row in enumerate(rows):
        gaps = [] if row is comparison.baseline else row.arm.paired_differences(comparison.baseline.arm)
        for axes, values in ((results, list(row.arm.finals.values())), (differences, gaps)):
            if value := estimate(values):
                axes.plot(values, [index + 0.22] * len(values), ".", color=f"C{index}", alpha=0.5)
                axes.errorbar(value.mean, index, xerr=value.margin, **_marker(row.arm, index))
            axes.xaxis.set_major_locator(MaxNLocator(5))
            axes.ticklabel_format(axis="x", useOffset=False)
    results.set_yticks(range(len(rows)), labels)
    results.set(ylim=(len(rows) - 0.4, -0.6), xlabel=f"final {_plain(comparison.metric)}, with 95% interval")
    differences.axvline(0, color="0.3", linewidth=0.8)
    differences.set_xlabel("difference from the baseline, paired by seed")
    verdicts = differences.secondary_yaxis("right")
    verdicts.set_yticks(range(len(rows)), [comparison.verdict(row.arm) for row in rows])
    return _finish(figure)


def curves(comparison: Comparison) -> Figure:
    """Plot the metric against tokens and against time, and its paired difference, which shows what those hide."""
    figure = Figure(figsize=(15, 4.2), layout="constrained")
    by_tokens, by_time, paired = figure.subplots(1, 3)
    by_time.sharey(by_tokens)
    baseline = _curves(comparison.baseline.arm, comparison.metric)
    for index, row in enumerate(comparison.rows):
        if not (seeds := _curves(row.arm, comparison.metric)):
            continue
        tokens = _shared_tokens(list(seeds.values()))
        seconds = [np.interp(tokens, curve[0], curve[1]) for curve in seeds.values()]
        values = [_values_at(tokens, curve) for curve in seeds.values()]
        _plot_band(by_tokens, tokens, values, index, _label(comparison, row))
        _plot_band(by_time, np.mean(seconds, axis=0), values, index)
        pairs = [(seeds[seed], baseline[seed]) for seed in seeds if seed in baseline]
        if pairs and row is not comparison.baseline:
            tokens = _shared_tokens([curve for pair in pairs for curve in pair])
            gaps = [_values_at(tokens, own) - _values_at(tokens, base) for own, base in pairs]
            _plot_band(paired, tokens, gaps, index)
    by_tokens.axhline(comparison.target, color="0.3", linewidth=0.8, linestyle=":", label="target")
    by_time.axhline(comparison.target, color="0.3", linewidth=0.8, linestyle=":")
    paired.axhline(0, **_line(0))
    by_tokens.set(xlabel="tokens", ylabel=f"{_plain(comparison.metric)}, with 95% interval")
    by_time.set(xlabel="seconds in training steps")
    paired.set(xlabel="tokens", ylabel="difference from the baseline")
    for axes in (by_tokens, paired):
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.xaxis.set_major_locator(MaxNLocator(5))
    return _finish(figure)


def learning_rate(comparison: Comparison) -> Figure:
    """Plot the final value against the learning rate. A cross at the top marks one at which a seed diverged."""
    figure = Figure(figsize=(10, 4.4), layout="constrained")
    axes = figure.subplots()
    for index, (name, arms) in enumerate(_lr_lines(comparison).items()):
        if arms:
            means = [arm.result.mean if arm.result else math.nan for arm in arms.values()]
            axes.plot(list(arms), means, label=_plain(name), **_line(index))
        for lr, arm in arms.items():
            if arm.result:
                axes.errorbar(lr, arm.result.mean, arm.result.margin, **_marker(arm, index))
            if arm.diverged:
                top = axes.get_xaxis_transform()
                axes.plot(lr, 0.97 - 0.035 * index, "x", color=f"C{index}", transform=top, label="diverged")
                axes.update_datalim([(lr, 0)], updatey=False)
    axes.margins(y=0.1)
    axes.set(xscale="log", xlabel=LR, ylabel=f"final {_plain(comparison.metric)}, with 95% interval")
    return _finish(figure)


def _lr_lines(comparison: Comparison) -> dict[str, dict[float, Arm]]:
    """Return each row's arms by ascending learning rate, or none for a row that tried only one."""
    families = {row.name: row.by_lr for row in comparison.rows}
    if comparison.varied == [LR]:
        families = {"all arms": [row.arm for row in comparison.rows]}
    lines = {}
    for name, arms in families.items():
        by_lr = {lr: arm for arm in arms if (lr := as_number(arm.settings.get(LR)))}  # a log axis has no 0
        lines[name] = dict(sorted(by_lr.items())) if len(by_lr) > 1 else {}
    return lines


def _curves(arm: Arm, metric: str) -> dict[str, np.ndarray]:
    """Return each finished seed's curve as (3, points): tokens, seconds and values."""
    return {seed: np.array(curve).T for seed in arm.finals if (curve := arm.runs[seed].curve(metric))}


def _values_at(tokens: np.ndarray, curve: np.ndarray) -> np.ndarray:
    return np.interp(tokens, curve[0], curve[2])


def _shared_tokens(curves: list[np.ndarray]) -> np.ndarray:
    """Return the token counts of the first curve that lie within the range of all, thinned out from the end."""
    tokens = curves[0][0]
    tokens = tokens[(tokens >= max(c[0, 0] for c in curves)) & (tokens <= min(c[0, -1] for c in curves))]
    stride = len(tokens) // _MAX_POINTS + 1
    return tokens[::-stride][::-1]


def _plot_band(
    axes: Axes, x: np.ndarray, seeds: list[np.ndarray], index: int, label: str | None = None
) -> None:
    points = [point for column in np.transpose(seeds) if (point := estimate(column.tolist()))]
    mean = np.array([point.mean for point in points])
    margin = np.array([point.margin or 0 for point in points])
    if len(points) == 1:
        axes.errorbar(x, mean, margin, fmt="o", color=f"C{index}", capsize=3, label=label)
    else:
        axes.plot(x, mean, label=label, **_line(index))
        axes.fill_between(x, mean - margin, mean + margin, color=f"C{index}", alpha=0.13, linewidth=0)


def _line(index: int) -> dict[str, Any]:
    return {"color": f"C{index}", "linestyle": ("-", "--", "-.")[index // 10 % 3]}  # ten colours repeat


def _marker(arm: Arm, index: int) -> dict[str, Any]:
    """Style a mean's marker, which is hollow if the arm lacks a seed."""
    return {"fmt": "o", "color": f"C{index}", "mfc": "white" if arm.missing else f"C{index}", "capsize": 3}


def _label(comparison: Comparison, row: Row) -> str:
    if comparison.is_tuned and row.arm.finals:
        return _plain(f"{row.name} (lr\N{NO-BREAK SPACE}{row.arm.settings.get(LR)})")
    return _plain(row.name)


def _plain(text: str) -> str:
    """Wrap a label, and escape dollar signs, which matplotlib would read as a formula."""
    return textwrap.fill(text, 44).replace("$", r"\$")


def _finish(figure: Figure) -> Figure:
    for axes in figure.axes:
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    handles, labels = figure.axes[0].get_legend_handles_labels()
    if legend := dict(zip(labels, handles, strict=True)):
        figure.legend(legend.values(), legend, loc="outside right upper", frameon=False, fontsize=9)
        lines = sum(label.count("\n") + 1 for label in legend)
        figure.set_figheight(max(figure.get_figheight(), 0.21 * lines))
    return figure
