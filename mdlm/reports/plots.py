"""A comparison's figures, each with one pair of axes and as wide as a paper's text. An arm has one colour in all."""

import math
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, NullFormatter

from mdlm.reports.comparison import LR, Arm, Comparison, Row, as_number, estimate
from mdlm.reports.labels import metric_label, unit_of

_WIDTH, _HEIGHT = 5.5, 3.2  # inches
_MAX_POINTS = 200
_WIDEST_BAND = 0.25  # of the range of all that is plotted; a wider interval gives way to the seeds' own lines


@dataclass(frozen=True)
class _Series:
    index: int  # of its arm
    label: str
    x: np.ndarray
    seeds: np.ndarray  # (seeds, points)

    @property
    def margins(self) -> np.ndarray:
        """Half the width of the 95% interval at each point."""
        return np.array([(point and point.margin) or 0 for point in map(estimate, self.seeds.T.tolist())])


def figures(comparison: Comparison) -> Iterator[tuple[str, Figure]]:
    yield "final", final(comparison)
    if any(comparison.difference(row.arm) for row in comparison.rows):
        yield "difference", difference(comparison)
    if series := list(_series(comparison, by_time=False)):
        yield "curves", curves(comparison, series, "training tokens")
    if series := [each for each in _series(comparison, by_time=True) if np.isfinite(each.x).all()]:
        yield "curves_by_time", curves(comparison, series, "time in training steps (seconds)")
    if series := list(_paired_series(comparison)):
        yield "curves_difference", paired_curves(comparison, series)
    if any(_lr_lines(comparison).values()):
        yield "learning_rate", learning_rate(comparison)


def save(figure: Figure, path: Path) -> None:
    with matplotlib.rc_context({"pdf.fonttype": 42}):  # publishers refuse the default, Type 3
        figure.savefig(path, dpi=150)


def final(comparison: Comparison) -> Figure:
    figure, axes = _by_arm(comparison, [list(row.arm.finals.values()) for row in comparison.rows])
    axes.set_xlabel(_plain(f"final {metric_label(comparison.metric)}"))
    return _finish(figure)


def difference(comparison: Comparison) -> Figure:
    gaps = [row.arm.paired_differences(comparison.baseline.arm) for row in comparison.rows[1:]]
    figure, axes = _by_arm(comparison, [[], *gaps])
    axes.axvline(0, color="0.3", linewidth=0.8)
    axes.set_xlabel(_plain(_difference_label(comparison), 36))
    verdicts = axes.secondary_yaxis("right")
    labels = [_plain(comparison.verdict(row.arm), 14) for row in comparison.rows]
    verdicts.set_yticks(range(len(labels)), labels, fontsize=8)
    return _finish(figure)


def _by_arm(comparison: Comparison, values: list[list[float]]) -> tuple[Figure, Axes]:
    """Plot each arm's mean with its 95% interval. The small dots are seeds."""
    rows = comparison.rows
    labels = [_label(comparison, row, 28) for row in rows]
    row_height = 0.3 + 0.14 * max(label.count("\n") for label in labels)
    figure, axes = _figure(1 + len(rows) * row_height)
    for index, (row, seeds) in enumerate(zip(rows, values, strict=True)):
        if value := estimate(seeds):
            axes.plot(seeds, [index + 0.22] * len(seeds), ".", color=f"C{index}", alpha=0.5)
            axes.errorbar(value.mean, index, xerr=value.margin, **_marker(row.arm, index))
    axes.xaxis.set_major_locator(MaxNLocator(4))
    axes.ticklabel_format(axis="x", useOffset=False)
    axes.set_yticks(range(len(rows)), labels)
    axes.set_ylim(len(rows) - 0.4, -0.6)
    return figure, axes


def curves(comparison: Comparison, series: list[_Series], x_label: str) -> Figure:
    figure, axes = _figure()
    note = _plot_series(axes, series)
    axes.axhline(comparison.target, color="0.3", linewidth=0.8, linestyle=":", label="target")
    axes.set(xlabel=x_label, ylabel=_plain(metric_label(comparison.metric)))
    return _finish(figure, note)


def paired_curves(comparison: Comparison, series: list[_Series]) -> Figure:
    """Plot the difference from the baseline, which shows what the curves themselves hide."""
    figure, axes = _figure()
    axes.axhline(0, label=_label(comparison, comparison.baseline), **_line(0))
    note = _plot_series(axes, series)
    axes.set(xlabel="training tokens", ylabel=_plain(_difference_label(comparison), 36))
    return _finish(figure, note)


def _series(comparison: Comparison, by_time: bool) -> Iterator[_Series]:
    for index, row in enumerate(comparison.rows):
        if seeds := list(_curves(row.arm, comparison.metric).values()):
            tokens = _shared_tokens(seeds)
            seconds = np.mean([np.interp(tokens, curve[0], curve[1]) for curve in seeds], axis=0)
            values = np.array([_values_at(tokens, curve) for curve in seeds])
            if len(tokens):
                yield _Series(index, _label(comparison, row), seconds if by_time else tokens, values)


def _paired_series(comparison: Comparison) -> Iterator[_Series]:
    baseline = _curves(comparison.baseline.arm, comparison.metric)
    for index, row in enumerate(comparison.rows[1:], 1):
        seeds = _curves(row.arm, comparison.metric)
        if pairs := [(seeds[seed], baseline[seed]) for seed in seeds if seed in baseline]:
            tokens = _shared_tokens([curve for pair in pairs for curve in pair])
            gaps = np.array([_values_at(tokens, own) - _values_at(tokens, base) for own, base in pairs])
            if len(tokens):
                yield _Series(index, _label(comparison, row), tokens, gaps)


def _plot_series(axes: Axes, series: list[_Series]) -> str | None:
    """Plot each mean with its interval, or with its seeds if an interval would swamp the plot. Return which."""
    spread = np.ptp(np.concatenate([each.seeds.ravel() for each in series]))
    widest = max(2 * each.margins.max() for each in series)
    has_bands = widest <= _WIDEST_BAND * spread
    for each in series:
        mean = each.seeds.mean(axis=0)
        style: dict[str, Any] = _line(each.index) | {"marker": "o" if len(mean) == 1 else None}
        axes.plot(each.x, mean, label=each.label, **style)
        if not has_bands:
            axes.plot(each.x, each.seeds.T, linewidth=0.6, markersize=3, alpha=0.5, **style)
        elif len(mean) == 1:
            axes.errorbar(each.x, mean, each.margins, color=style["color"], capsize=3)
        else:
            low, high = mean - each.margins, mean + each.margins
            axes.fill_between(each.x, low, high, color=style["color"], alpha=0.15, linewidth=0)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.xaxis.set_major_locator(MaxNLocator(5))
    if not widest:
        return None
    return "means, with 95% intervals" if has_bands else "means, with a thin line for each seed"


def learning_rate(comparison: Comparison) -> Figure:
    """Plot the final value against the learning rate. A cross at the top marks one at which a seed diverged."""
    figure, axes = _figure()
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
    axes.set(
        xscale="log", xlabel="peak learning rate", ylabel=_plain(f"final {metric_label(comparison.metric)}")
    )
    tried = sorted({lr for arms in _lr_lines(comparison).values() for lr in arms})
    if len(tried) <= 8:
        axes.set_xticks(tried, [f"{lr:.2g}" for lr in tried])
        axes.xaxis.set_minor_formatter(NullFormatter())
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


def _line(index: int) -> dict[str, Any]:
    return {"color": f"C{index}", "linestyle": ("-", "--", "-.")[index // 10 % 3]}  # ten colours repeat


def _marker(arm: Arm, index: int) -> dict[str, Any]:
    """Style a mean's marker, which is hollow if the arm lacks a seed."""
    return {"fmt": "o", "color": f"C{index}", "mfc": "white" if arm.missing else f"C{index}", "capsize": 3}


def _label(comparison: Comparison, row: Row, width: int = 38) -> str:
    if comparison.is_tuned and row.arm.finals:
        return _plain(f"{row.name} (lr\N{NO-BREAK SPACE}{row.arm.settings.get(LR)})", width)
    return _plain(row.name, width)


def _difference_label(comparison: Comparison) -> str:
    unit = unit_of(comparison.metric)
    return "difference from the baseline, seed by seed" + (f" ({unit})" if unit else "")


def _plain(text: str, width: int = 44) -> str:
    """Wrap a label, and escape dollar signs, which matplotlib would read as a formula."""
    return textwrap.fill(text, width).replace("$", r"\$")


def _figure(height: float = _HEIGHT) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(_WIDTH, height), layout="constrained")
    axes = figure.subplots()
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(labelsize=8)
    axes.xaxis.label.set_fontsize(9)
    axes.yaxis.label.set_fontsize(9)
    return figure, axes


def _finish(figure: Figure, note: str | None = None) -> Figure:
    """Put the legend under the axes, where it hides no curve, and make the figure that much taller."""
    handles, labels = figure.axes[0].get_legend_handles_labels()
    if legend := dict(zip(labels, handles, strict=True)):
        style: dict[str, Any] = {"ncols": 2, "frameon": False, "fontsize": 8, "title_fontsize": 8}
        figure.legend(legend.values(), legend, loc="outside lower center", title=note, **style)
        lines = math.ceil(len(legend) / 2) * max(label.count("\n") + 1 for label in legend)
        figure.set_figheight(figure.get_figheight() + 0.18 * lines)
    return figure
