"""A study's table and figures. Each arm is paired by seed with a baseline, and with runs of the default."""

import csv
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, NullLocator

from experiments.study import LR, SEEDS, Arm, Study
from mdlm.reports import estimate
from mdlm.reports.plots import save

_LOSS = "validation NELBO (nats a token)"


@dataclass(frozen=True)
class Result:
    name: str
    arm: Arm
    baseline: Arm

    @property
    def shape(self) -> tuple[int, int]:
        return self.arm["model.dim"], self.arm["trainer.steps"]


def steps_to_reach(loss: float, steps: Sequence[int], losses: Sequence[float]) -> float:
    """Interpolate in log steps between whole runs of rising length. Past the ends, the nearest two are extended."""
    after = min(max(sum(each > loss for each in losses), 1), len(steps) - 1)
    share = (losses[after - 1] - loss) / (losses[after - 1] - losses[after])
    return steps[after - 1] * (steps[after] / steps[after - 1]) ** share


def line_of(study: Study, result: Result) -> dict[str, Any]:
    width, steps = result.shape
    losses = np.array(study.losses(result.arm))
    loss = estimate(losses.tolist())
    difference = estimate((losses - study.losses(result.baseline)).tolist())
    lengths = study.size.lengths
    curves = np.array([study.losses(study.default(width, each)) for each in lengths]).T  # (seeds, lengths)
    log_ratio = estimate(
        math.log(steps / steps_to_reach(each, lengths, curve))
        for each, curve in zip(losses, curves, strict=True)
    )
    figures = {
        **{f"seed_{seed}": each for seed, each in zip(SEEDS, losses, strict=True)},
        "nelbo": loss.mean,
        "nelbo_margin": loss.margin,
        "difference": difference.mean,
        "difference_margin": difference.margin,
        "token_ratio": math.exp(log_ratio.mean),
        "token_ratio_low": math.exp(log_ratio.mean - log_ratio.margin),
        "token_ratio_high": math.exp(log_ratio.mean + log_ratio.margin),
    }
    settings = {"arm": result.name, "width": width, "steps": steps, "lr": result.arm[LR]}
    return settings | {name: round(value, 4) for name, value in figures.items()}


def write_csv(study: Study, name: str, lines: list[dict[str, Any]]) -> None:
    study.output.mkdir(parents=True, exist_ok=True)
    with (study.output / name).open("w", newline="") as file:
        writer = csv.DictWriter(file, list(lines[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(lines)


def write_runs(study: Study, keys: Sequence[str]) -> None:
    """List every run of both studies, those of the tuning too."""
    lines = [
        {key: run.setting(key) for key in (*keys, "seed")}
        | {"nelbo": round(run.final("val/nelbo") or math.inf, 4)}
        for run in study.ended
    ]
    write_csv(study, "runs.csv", sorted(lines, key=str))


def plot_by_tokens(study: Study, default_name: str, others: list[Result]) -> None:
    """Every point is the end of a whole run, and every small dot a seed."""
    lines: dict[tuple[str, int], list[Arm]] = {}
    for width in study.size.widths:
        lines[default_name, width] = [study.default(width, steps) for steps in study.size.lengths]
    for result in others:
        lines.setdefault((result.name, result.shape[0]), []).append(result.arm)
    names = list(dict.fromkeys(name for name, _ in lines))

    figure = Figure(figsize=(5.5, 3.8), layout="constrained")
    axes = figure.subplots()
    ticks = set()
    for (name, width), arms in lines.items():
        tokens = [study.runs(arm)[0].curve("val/nelbo")[-1].tokens for arm in arms]
        ticks.update(tokens)
        losses = np.array([study.losses(arm) for arm in arms])
        color = f"C{names.index(name)}"
        style, marker = ("--", "o") if width == study.size.widths[0] else ("-", "s")
        label = f"{name}, width {width}"
        axes.plot(tokens, losses.mean(1), style + marker, color=color, fillstyle="none", label=label)
        axes.plot(tokens, losses, ".", color=color, markersize=3)
    axes.set(xscale="log", xlabel="training tokens", ylabel=f"final {_LOSS}", xticks=sorted(ticks))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.xaxis.set_minor_locator(NullLocator())
    figure.legend(loc="outside lower center", ncols=2, frameon=False, fontsize=8)
    _save(study, figure, "tokens")


def plot_differences(study: Study, results: list[Result]) -> None:
    """Plot each arm's mean paired difference with its 95% interval, above its seeds."""
    figure = Figure(figsize=(5.5, 0.9 + 0.28 * len(results)), layout="constrained")
    axes = figure.subplots()
    for place, result in enumerate(results):
        seeds = np.subtract(study.losses(result.arm), study.losses(result.baseline)).tolist()
        difference = estimate(seeds)
        axes.errorbar(difference.mean, place, xerr=difference.margin, fmt="o", color="C0", markersize=4)
        axes.plot(seeds, [place + 0.25] * len(seeds), ".", color="0.6", markersize=4)
    axes.axvline(0, color="0.3", linewidth=0.8)
    axes.set_yticks(range(len(results)), [result.name for result in results], fontsize=8)
    axes.set(xlabel=f"change in {_LOSS}", ylim=(len(results) - 0.4, -0.6))
    _save(study, figure, "difference")


def _save(study: Study, figure: Figure, name: str) -> None:
    figure.axes[0].grid(alpha=0.25)
    figure.axes[0].spines[["top", "right"]].set_visible(False)
    for suffix in ("png", "pdf"):
        save(figure, study.output / f"{name}.{suffix}")
