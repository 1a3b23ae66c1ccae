"""Schedules, time sampling, complementary masks and weightings, one at a time, by the final NELBO.

python -m experiments.masking.run cpu
"""

from experiments.study import Arm, Study
from experiments.study_results import Result, line_of, plot_by_tokens, plot_differences, write_csv

NELBO = {"time_sampling": "stratified"}
BELL = "time_sampling=bell"
CLIPPED = "masking=clipped"


def same_loss(batch_size: int) -> dict[str, Arm]:
    """Return other estimators of the NELBO. They change only the gradient's variance."""
    return {
        **{f"masking={name}": {"masking": name} for name in ("cosine", "polynomial", "geometric")},
        "time_sampling=independent": {"time_sampling": "independent"},
        # Half the sequences, each twice, is the same work.
        "complementary masks": {"objective.complementary": True, "trainer.batch_size": batch_size // 2},
    }


OTHER_LOSS = {
    BELL: {"time_sampling": "bell"},
    CLIPPED: {"masking": "clipped"},
    **{f"weighting={name}": {"weighting": name} for name in ("t_step", "unweighted", "cart")},
}


def screening_baseline(study: Study) -> Arm:
    return study.tune(study.default(study.size.widths[0], study.size.steps[0]) | NELBO)


def main() -> None:
    study = Study(__file__, __doc__)
    baseline = screening_baseline(study)
    arms = same_loss(study.size.batch_size) | OTHER_LOSS
    screened = [Result(name, baseline | change, baseline) for name, change in arms.items()]
    results = [Result("NELBO", baseline, baseline), *screened]
    for width in study.size.widths:  # the two best go on to long runs
        baseline = study.default(width, study.size.steps[-1]) | NELBO
        results.append(Result("NELBO", baseline, baseline))
        results += [Result(name, baseline | arms[name], baseline) for name in (BELL, CLIPPED)]
    write_csv(study, "results.csv", [line_of(study, result) for result in results])
    plot_by_tokens(study, BELL, [result for result in results if result.name in ("NELBO", CLIPPED)])
    plot_differences(study, screened)


if __name__ == "__main__":
    main()
