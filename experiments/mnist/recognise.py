"""How often a classifier takes a run's samples for their label, and the run's NELBO beside pixel frequencies.

python -m experiments.mnist.recognise RUN DATA
"""

import argparse
import json
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from scipy.stats import binomtest
from sklearn.decomposition import PCA
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVC

import mdlm
from mdlm.data import Images
from mdlm.evals.held_out import measure_nelbo
from mdlm.sampling import Even, Painter, Sampler, pictures

HERE = Path(__file__).parent
GUIDANCE, STEPS, PER_CLASS, DRAWS = (0, 1, 2, 4), 32, 10, 2


def frequencies(shades: np.ndarray, bins: int) -> np.ndarray:
    """(images, pixels) to (pixels, bins), with a tenth of an image added to each bin."""
    counts = np.stack([np.bincount(pixel, minlength=bins) for pixel in shades.T]) + 0.1
    return counts / counts.sum(axis=1, keepdims=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("data", help="the run's data.path, so that the same images are held out")
    options = parser.parse_args()
    lm = mdlm.load(options.run)
    format = lm.model.vocabulary.image
    corpus = Images(options.data, bins=format.bins).open()
    (train,), held_out = corpus.sources.values(), corpus.validation
    seen, unseen = (format.encode(part.images, part.labels) for part in (train, held_out))

    scores = measure_nelbo(held_out, lm, format.length, DRAWS, seed=0)
    pixels, shades = np.arange(format.length - 1), unseen[:, 1:]
    overall = frequencies(seen[:, 1:], format.bins)
    by_class = np.stack(
        [frequencies(seen[train.labels == c, 1:], format.bins) for c in range(format.classes)]
    )
    results = {
        "step": lm.origin["step"],
        "images": {"trained": len(seen), "held_out": len(unseen)},
        "nats_per_pixel": {
            "model": scores["nelbo"],
            "model_stderr": scores["nelbo_stderr"],
            "pixel_frequencies": -np.log(overall[pixels, shades]).mean(),
            "pixel_frequencies_by_class": -np.log(by_class[held_out.labels[:, None], pixels, shades]).mean(),
        },
    }

    classifier = make_pipeline(PCA(50, random_state=0), SVC(C=5))
    classifier.fit(format.decode(seen).reshape(len(seen), -1), train.labels)

    def judged(images: np.ndarray, labels: np.ndarray) -> dict:
        flat = images.reshape(len(images), -1)
        test = binomtest(int((classifier.predict(flat) == labels).sum()), len(labels))
        variance = np.mean([(flat[labels == c] / 255).var(axis=0, ddof=1) for c in range(format.classes)])
        return {
            "recognised": test.statistic,
            "interval": list(test.proportion_ci(method="wilson")),
            "spread": np.sqrt(variance),  # of a pixel within a class
            "ink": flat.mean() / 255,
        }

    results["real"] = judged(format.decode(unseen), held_out.labels)
    labels = np.tile(np.arange(format.classes), PER_CLASS)
    uniform = np.random.default_rng(0).random((len(labels), len(pixels), 1))
    independent = (by_class[labels].cumsum(axis=-1) < uniform).sum(axis=-1)
    results["pixel_frequencies_by_class"] = judged(
        format.decode(np.column_stack([labels, independent])), labels
    )

    results["guidance"], figure = {}, Figure(figsize=(10, 10.6), layout="constrained")
    for strength, axes in zip(GUIDANCE, figure.subplots(2, 2).flat, strict=True):
        images = Painter(lm.network, Sampler(Even(STEPS), guidance=strength)).paint(labels.tolist()).images
        results["guidance"][strength] = found = judged(images, labels)
        print(strength, found, flush=True)
        axes.imshow(pictures.tiled(images, format.classes), cmap="gray", vmin=0, vmax=255)
        axes.set(title=f"guidance {strength}: {found['recognised']:.0%} recognised", xticks=[], yticks=[])
    figure.savefig(HERE / "grid.png", dpi=100)
    (HERE / "results.json").write_text(json.dumps(results, indent=2) + "\n")
    plot(results)


def plot(results: dict) -> None:
    figure = Figure(figsize=(8, 3.2), layout="constrained")
    left, right = figure.subplots(1, 2)
    arms = results["guidance"].values()
    shares, intervals = (np.array([arm[key] for arm in arms]) for key in ("recognised", "interval"))
    left.errorbar(GUIDANCE, shares, np.abs(intervals.T - shares), marker="o", capsize=3, label="samples")
    right.plot(GUIDANCE, [arm["spread"] for arm in arms], marker="o")
    names = {"recognised": "recognised as their label", "spread": "a pixel's spread within a class"}
    for axes, (key, name) in zip((left, right), names.items(), strict=True):
        axes.axhline(results["real"][key], color="grey", linestyle="--", label="real, held out")
        axes.set(xlabel="sampler.guidance", ylabel=name, xticks=GUIDANCE)
    left.legend()
    figure.savefig(HERE / "guidance.png", dpi=120)


if __name__ == "__main__":
    main()
