"""Each estimator's bias and variance beside the true policy gradient: python -m experiments.post_training.estimators"""

import csv
import tempfile
from pathlib import Path

import torch

from experiments.post_training import enumeration
from mdlm.diffusion import WholeRow

LENGTH = 4
BATCHES = 60
BATCH_SIZE = 512
ESTIMATORS = {
    "trajectory": "task/estimator=trajectory",
    "trajectory, 2 views": "task/estimator=trajectory task.estimator.max_views=2",
    "elbo": "task/estimator=elbo",
    "spg": "task/estimator=spg",
    "d1": "task/estimator=d1",
}


def main() -> None:
    rows = [["estimator", "bias", "cosine", "variance"]]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "policy")
        true = enumeration.true_gradient(enumeration.save_policy(folder, WholeRow()), LENGTH, LENGTH + 1)
        for name, keys in ESTIMATORS.items():
            keys = f"{enumeration.grpo_keys(folder, LENGTH)} trainer.batch_size={BATCH_SIZE} {keys}"
            trainer = enumeration.trainer_for(folder, keys)
            gradients = torch.stack(
                [enumeration.gradient_of_step(trainer, step) for step in range(1, BATCHES + 1)]
            )
            gradients /= true.norm()
            variance = gradients.var(dim=0).sum()
            # The mean's own noise is taken out of its distance from the truth.
            bias = (
                ((gradients.mean(dim=0) - true / true.norm()).square().sum() - variance / BATCHES)
                .clamp_min(0)
                .sqrt()
            )
            cosine = torch.cosine_similarity(gradients.mean(dim=0), true, dim=0)
            rows.append([name, f"{bias:.2f}", f"{cosine:.3f}", f"{variance * BATCH_SIZE:.1f}"])
            print(*rows[-1], sep="\t", flush=True)
    with Path(__file__).with_name("estimators.csv").open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows(rows)


if __name__ == "__main__":
    main()
