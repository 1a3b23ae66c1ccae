"""The variance of a step's gradient under each arm of the masking study, at the baseline's final weights.

python -m experiments.masking.variance cpu
"""

import csv
from pathlib import Path

import torch
from matplotlib.figure import Figure

from experiments.masking.run import arms
from experiments.study import Study
from mdlm.checkpoint.state import load_weights
from mdlm.config.command import compose
from mdlm.parallel.world import joined
from mdlm.reports import estimate
from mdlm.training.build import build_trainer, choose_plan
from mdlm.training.resolve import resolve
from mdlm.training.spec import make_spec

BATCHES = 64


def variance(keys: list[str], model: Path) -> float:
    """Summed over all weights, between batches of other sequences and masks.

    Each arm's loss is first scaled to give a token a mean weight of 1, which the ELBO's does already.
    """
    keys = [*keys, "trainer.grad_clip=null"]
    spec = make_spec(resolve(compose("train", keys), keys).config)
    with joined(spec.hardware) as world:
        trainer = build_trainer(spec, world, choose_plan(spec, world))
        load_weights(trainer.state, [model])
        weights = trainer.state.model.weights.values()
        total = squares = weight = tokens = 0.0
        for batches in map(trainer.loader.batches, range(1, BATCHES + 1)):
            trainer.compute_gradients(batches)
            gradient = torch.cat([each.grad.flatten() for each in weights]).double()
            trainer.state.optimizer.zero_grad()
            total += gradient
            squares += gradient @ gradient
            weight += sum(batch.weights.sum() for batch in batches)
            tokens += sum(batch.counts[0] for batch in batches)
    scale = 1.0 if "weighting=elbo" in keys else float(tokens / weight)
    return float(squares - total @ total / BATCHES) / (BATCHES - 1) * scale**2


def plot(rows: list[dict], path: Path) -> None:
    figure = Figure(figsize=(8, 3.8), layout="constrained")
    axes = figure.subplots()
    for place, row in enumerate(rows):
        seeds = [value for key, value in row.items() if key.startswith("seed")]
        axes.plot(seeds, [place] * len(seeds), ".", color="0.6")
        axes.plot(row["variance"], place, "o", color="C0")
    axes.axvline(rows[0]["variance"], color="0.6", linestyle=":")
    axes.set_yticks(range(len(rows)), [row["arm"].replace(" ", "\n") for row in rows])
    axes.set(
        xlabel="variance of a step's gradient (small dots are seeds)", xlim=0, ylim=(len(rows) - 0.5, -0.5)
    )
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def main() -> None:
    study = Study(__file__, __doc__)
    models = {run.seed: run.folder / "model" for run in study.runs_of("masking=linear")}
    rows = []
    for arm in arms(study.size.batch_size):
        seeds = {
            f"seed_{seed}": round(variance(study.keys(f"{arm} seed={seed}"), models[seed]), 4)
            for seed in sorted(models)
        }
        mean = estimate(seeds.values())
        rows.append(
            {"arm": arm, "variance": round(mean.mean, 4), "margin_95": round(mean.margin, 4), **seeds}
        )
        print(rows[-1], flush=True)
    folder = study.home if study.is_published else study.folder / "report"
    with (folder / "variance.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
    plot(rows, folder / "variance.png")


if __name__ == "__main__":
    main()
