"""Draws curves.png."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

_MAX_POINTS = 2000  # of a curve
_PANELS = ("train/lr", "train/grad_norm", "perf/tokens_per_s")  # beside that of the loss
# Post-training is judged by these, so they take the place of the loss.
SCORES = (
    "train/reward",
    "val/reward",
    "train/preference_accuracy",
    "val/preference_accuracy",
    "val/agreement",
    "val/tokens_per_pass",
)
_DRAWN = ("train/loss", "train/loss_smoothed", "val/nelbo", *SCORES, *_PANELS)


class Curves:
    """Keeps evenly spaced points of each metric that is drawn, and its last one, in bounded memory."""

    def __init__(self) -> None:
        self.points: dict[str, list[tuple[float, float]]] = {name: [] for name in _DRAWN}
        self.seen = dict.fromkeys(_DRAWN, 0)
        self.stride = dict.fromkeys(_DRAWN, 1)
        self.last: dict[str, tuple[float, float]] = {}

    def add(self, record: Mapping[str, Any]) -> None:
        for name, points in self.points.items():
            if record.get(name) is None:
                continue
            self.last[name] = (record["step"], record[name])
            if self.seen[name] % self.stride[name] == 0:
                points.append(self.last[name])
            self.seen[name] += 1
            if len(points) > _MAX_POINTS:
                del points[1::2]
                self.stride[name] *= 2

    def series(self, name: str) -> np.ndarray:
        """Return the steps and the values."""
        points = [*self.points[name], self.last[name]] if name in self.last else []
        return np.array(points).reshape(-1, 2).T


def draw_curves(curves: Curves, path: Path) -> None:
    from matplotlib.figure import Figure  # slow to import

    series = curves.series
    figure = Figure(figsize=(10, 4.6), layout="constrained")
    axes = figure.subplot_mosaic([["loss", name] for name in _PANELS], width_ratios=[2, 1])
    loss = axes.pop("loss")
    if scores := [name for name in SCORES if name in curves.last]:
        for name in scores:
            label = f"{name} (last {curves.last[name][1]:.3f})"
            loss.plot(*series(name), "o-" if name.startswith("val/") else "-", markersize=4, label=label)
        loss.set(xlabel="step")
    else:
        steps, nelbos = series("val/nelbo")
        loss.plot(*series("train/loss"), color="0.8", linewidth=0.8, label="train/loss")
        loss.plot(*series("train/loss_smoothed"), color="0.35", linewidth=1, label="train/loss_smoothed")
        if len(nelbos):
            loss.plot(steps, nelbos, "o-", markersize=4, label=f"val/nelbo (last {nelbos[-1]:.3f})")
        loss.set(xlabel="step", ylabel="nats a token")
    loss.legend(frameon=False)
    for name, axis in axes.items():
        axis.plot(*series(name), linewidth=0.9)
        axis.set_title(name, fontsize=9, loc="left")
        axis.set_ylim(bottom=0)
        axis.tick_params(labelsize=8)
    for axis in figure.axes:
        axis.grid(alpha=0.25)
        axis.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100)
