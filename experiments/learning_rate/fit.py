"""Fit the learning rate rule to sweep.csv, plot the sweep, and set the rule beside published settings.

python -m experiments.learning_rate.fit
"""

import numpy as np
from matplotlib.figure import Figure
from scipy.optimize import minimize

from experiments.learning_rate.sweep import HOME, Cell, read_sweep
from mdlm.training import scaling

RULES = {"muon_adamw": scaling.MUON, "adamw": scaling.ADAMW}
# Name, optimiser, width, tokens in a batch, steps, learning rate. README.md gives the sources.
PUBLISHED = [
    ("Benchmark of optimisers, 124M", "muon_adamw", 768, 131_072, 128_000, 1e-3),
    ("Benchmark of optimisers, 720M", "muon_adamw", 2048, 1_015_808, 48_000, 1e-3),
    ("Benchmark of optimisers, 124M, WSD", "adamw", 768, 131_072, 128_000, 5e-4),
    ("MDLM, 110M", "adamw", 768, 524_288, 1_000_000, 3e-4),
    ("Pythia, 1B", "adamw", 2048, 2_097_152, 143_000, 2.5e-4),
]


def best_learning_rate(results: dict[float, float]) -> float:
    """Return the minimum of the parabola, in log learning rate, through the best run and its two neighbours."""
    best = min(results, key=results.__getitem__)
    a, b, _ = np.polyfit([-1, 0, 1], [results[best / 2], results[best], results[best * 2]], 2)
    return best * 2 ** (-b / (2 * a))


def features_of(cell: Cell) -> np.ndarray:
    return np.array([1, *np.log(np.divide(cell, (128, 2048, 1000)))])


def fit_to_losses(cells: dict[Cell, dict[float, float]]) -> None:
    """Minimise the squared NELBO above each cell's best. A curve with a flat bottom has no sharp optimum to fit."""

    def excess(coefficients: np.ndarray) -> np.ndarray:
        found = []
        for cell, results in cells.items():
            lrs, nelbos = np.array(sorted(results.items())).T
            log_lr = features_of(cell) @ coefficients
            found.append(np.interp(log_lr, np.log(lrs), nelbos - nelbos.min(), left=1, right=1))
        return np.array(found)

    features = np.array([features_of(cell) for cell in cells])
    start, *_ = np.linalg.lstsq(features, np.log([best_learning_rate(results) for results in cells.values()]))
    best = minimize(lambda coefficients: np.mean(excess(coefficients) ** 2), start, method="Nelder-Mead").x
    print(f"  base {np.exp(best[0]):.4f}; width, batch and steps exponents {best[1:].round(2)}")
    print(f"  above the best by at most {excess(best).max():.3f}")


def fit_to_optima(cells: dict[Cell, dict[float, float]]) -> None:
    features = np.array([features_of(cell) for cell in cells])
    targets = np.log([best_learning_rate(results) for results in cells.values()])
    coefficients, residual, *_ = np.linalg.lstsq(features, targets, rcond=None)
    variance = residual[0] / (len(cells) - len(coefficients))
    errors = np.sqrt(variance * np.diag(np.linalg.inv(features.T @ features)))
    print(f"  base {np.exp(coefficients[0]):.4f}; residuals of a factor {np.exp(np.sqrt(variance)):.2f}")
    for name, value, error in zip(("width", "batch", "steps"), coefficients[1:], errors[1:], strict=True):
        print(f"  {name} exponent {value:.2f} ± {error:.2f}")


def main() -> None:
    figure = Figure(figsize=(10, 4), layout="constrained")
    for axes, (optimizer, rule) in zip(figure.subplots(1, 2, sharey=True), RULES.items(), strict=True):
        print(optimizer)
        cells = read_sweep(optimizer)
        (fit_to_losses if optimizer == "adamw" else fit_to_optima)(cells)
        for cell, results in cells.items():
            results = dict(sorted(results.items()))
            ratios = [lr / rule(*cell) for lr in results]
            excess = np.array(list(results.values())) - min(results.values())
            axes.plot(ratios, excess, marker="o", label="{} / {:,} / {:,}".format(*cell))
        axes.set(xscale="log", title=optimizer, xlabel="learning rate / the rule's", ylim=(-0.01, 0.22))
        axes.set_xticks([0.25, 0.5, 1, 2, 4], ["¼", "½", "1", "2", "4"])
        axes.minorticks_off()
    figure.axes[0].set_ylabel("NELBO above the best (nats a token)")
    figure.legend(
        *figure.axes[1].get_legend_handles_labels(), loc="outside right", title="width / batch / steps"
    )
    figure.savefig(HOME / "sweep.png", dpi=110)
    for name, optimizer, width, batch_tokens, steps, lr in PUBLISHED:
        print(
            f"{name}, {optimizer}: published {lr:g}, the rule {RULES[optimizer](width, batch_tokens, steps):g}"
        )


if __name__ == "__main__":
    main()
