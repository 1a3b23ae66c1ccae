"""curves.png."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

_MAX_POINTS = 2000


def draw_curves(records: list[dict[str, Any]], path: Path) -> None:
    def series(name: str) -> np.ndarray:
        points = [(record["step"], record[name]) for record in records if record.get(name) is not None]
        return np.array(points[:: -(-len(points) // _MAX_POINTS) or 1]).reshape(-1, 2).T

    figure = Figure(figsize=(10, 4.6), layout="constrained")
    axes = figure.subplot_mosaic(
        [["loss", "train/lr"], ["loss", "train/grad_norm"], ["loss", "perf/tokens_per_s"]],
        width_ratios=[2, 1],
    )
    loss, (steps, bounds) = axes.pop("loss"), series("val/nelbo")
    loss.plot(*series("train/loss"), color="0.8", linewidth=0.8, label="train/loss")
    loss.plot(*series("train/loss_smoothed"), color="0.35", linewidth=1, label="train/loss_smoothed")
    if len(bounds):
        loss.plot(steps, bounds, "o-", markersize=4, label=f"val/nelbo (last {bounds[-1]:.3f})")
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
