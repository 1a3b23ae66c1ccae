"""The variance of a step's gradient under each arm of the masking study, at the baseline's final weights.

python -m experiments.masking.variance cpu
"""

from pathlib import Path
from statistics import median

import torch

from experiments.masking.run import OTHER_LOSS, same_loss, screening_baseline
from experiments.study import SEEDS, Study
from experiments.study_results import write_csv
from mdlm.checkpoint.state import load_weights
from mdlm.config.command import compose
from mdlm.parallel.world import joined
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


def main() -> None:
    study = Study(__file__, __doc__)
    baseline = screening_baseline(study)
    models = [run.folder / "model" for run in study.runs(baseline)]
    lines = []
    for name, change in ({"NELBO": {}} | same_loss(study.size.batch_size) | OTHER_LOSS).items():
        seeds = {
            f"seed_{seed}": round(variance(study.keys(baseline | change | {"seed": seed}), model), 3)
            for seed, model in zip(SEEDS, models, strict=True)
        }
        lines.append({"arm": name, **seeds, "median": median(seeds.values())})  # the tails are heavy
        print(lines[-1], flush=True)
    write_csv(study, "variance.csv", lines)


if __name__ == "__main__":
    main()
