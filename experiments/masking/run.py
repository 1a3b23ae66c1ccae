"""Schedules, time sampling, complementary masks and weightings, one at a time, by the final NELBO.

python -m experiments.masking.run cpu hydra/launcher=joblib
"""

from experiments.study import Study


def arms(batch_size: int) -> list[str]:
    return [
        *(f"masking={name}" for name in ("linear", "cosine", "polynomial", "geometric", "clipped")),
        "time_sampling=independent",
        f"objective.complementary=true trainer.batch_size={batch_size // 2}",  # the same work a step
        *(f"weighting={name}" for name in ("t_step", "unweighted", "cart")),
    ]


def main() -> None:
    study = Study(__file__, __doc__)
    for arm in arms(study.size.batch_size):
        study.sweep(arm)
    study.report()


if __name__ == "__main__":
    main()
