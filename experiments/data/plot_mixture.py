"""Draws the mixture that recipe=slm388 really trains on: python experiments/data/plot_mixture.py"""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

from mdlm.config.command import compose
from mdlm.config.instantiate import instantiate
from mdlm.data import SequenceStream

OUTPUT = Path(__file__).resolve().parents[2] / "docs/images/slm388_mixture.png"
WINDOW = 100  # steps averaged in a point


def main() -> None:
    config = compose("train", ["recipe=slm388"])
    corpus = instantiate(config["data"], "data").open(download=False)
    run = {key: config["trainer"][key] for key in ("steps", "epochs", "batch_size", "seq_len")}
    stream = SequenceStream(corpus, instantiate(config["curriculum"], "curriculum"), seed=0, **run)
    names = sorted(corpus.sources, key=corpus.weights.get, reverse=True)
    steps = np.arange(1, stream.steps + 1)
    shares = np.array([[row[name] for name in names] for row in map(stream.weights, steps)])
    means = 100 * shares.reshape(-1, WINDOW, len(names)).mean(axis=1)

    figure, axes = plt.subplots(figsize=(8, 4), layout="constrained")
    axes.stackplot(steps[WINDOW - 1 :: WINDOW], means.T, alpha=0.75, edgecolor="white", linewidth=0.5)
    for name, share, top in zip(names, means[-1], means[-1].cumsum(), strict=True):
        axes.text(1.01 * stream.steps, top - share / 2, f"{name} {share:.1f}%", va="center", fontsize=9)
    for start, end in (0, stream.boundaries[-1]), (stream.boundaries[-1], stream.steps):
        axes.text((start + end) / 2, 101, "{} × {:,}".format(*stream.shape(end)), ha="center", va="bottom")
    axes.axvline(stream.boundaries[-1], color="black", linewidth=0.8, linestyle="--")
    axes.set(xlim=(0, stream.steps), ylim=(0, 100), xlabel="step", ylabel="share of sequences, %")
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.spines[["top", "right"]].set_visible(False)
    OUTPUT.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(OUTPUT, dpi=110)


if __name__ == "__main__":
    main()
