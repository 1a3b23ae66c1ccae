"""Muon against a tuned AdamW at two sizes and two lengths, and then Muon's settings one at a time.

python -m experiments.muon.run cpu
"""

from experiments.study import ADAMW, LR, WARMUP, Arm, Study
from experiments.study_results import Result, line_of, plot_by_tokens, plot_differences, write_csv, write_runs

LR_SCALE = "optimizer.adamw_lr_scale"
BETAS = "optimizer.betas"
LR_SCALES = [{LR_SCALE: 2.0**doublings} for doublings in range(-1, 8)]


def tuned_adamw(study: Study) -> Arm:
    """Tune one setting after another, on the narrow model at the middle length."""
    steps = study.size.steps[1]
    arm = study.tune(ADAMW | study.shape(study.size.widths[0], steps) | {LR: study.size.lr})
    arm = study.tune(arm, LR_SCALES)
    arm = study.tune(arm, [{"model.init_scale": scale} for scale in (0.03, 0.1, 0.3, 1.0, 2.0)])
    arm = study.tune(arm, [{BETAS: [0.9, second]} for second in (0.8, 0.9, 0.95, 0.99, 0.999)])
    arm = study.tune(arm, [{BETAS: [first, arm[BETAS][1]]} for first in (0.5, 0.7, 0.8, 0.9, 0.95, 0.98)])
    arm = study.tune(arm, [{WARMUP: round(share * steps)} for share in (0.05, 0.15, 0.3, 0.5)])
    # The hidden matrices' learning rate, with the embedding's held still.
    arm = study.tune(
        arm, [{LR: arm[LR] / factor, LR_SCALE: arm[LR_SCALE] * factor} for factor in (0.5, 1, 2, 4, 8)]
    )
    return study.tune(arm)


def against_adamw(study: Study, width: int) -> list[Result]:
    """AdamW's learning rate is tuned again for each run, and then its embedding's. The other settings are kept."""
    tuned = tuned_adamw(study)
    lengths = study.size.steps

    def at_best_lr(steps: int) -> Arm:
        start = {LR: tuned[LR] * study.size.widths[0] / width}
        return study.tune(tuned | study.shape(width, steps, tuned[WARMUP] / lengths[1]) | start)

    short = study.tune(at_best_lr(lengths[0]), LR_SCALES)
    long = study.tune(at_best_lr(lengths[2]), [{LR_SCALE: each[LR_SCALE]} for each in (tuned, short)])
    return [Result("AdamW", arm, study.default(width, arm["trainer.steps"])) for arm in (short, long)]


def probe_adamws_defaults(study: Study, long: Arm) -> None:
    """Try the default `adamw_lr_scale` with one seed: against 1 in an untuned run, and in the tuned long one."""
    width, steps = long["model.dim"], study.size.steps[0]
    untuned = ADAMW | study.shape(width, steps) | {LR: long[LR]}
    for arm in (untuned | {LR_SCALE: 1.0}, untuned | {LR_SCALE: 8.0}, long | {LR_SCALE: 8.0}):
        study.runs(arm, seeds=[0])


def variants(study: Study, steps: int) -> list[Result]:
    width = study.size.widths[0]
    muon = study.default(width, steps)
    changes: dict[str, Arm] = {"momentum=0.9": {"optimizer.momentum": 0.9}}
    if steps == study.size.steps[0]:
        same_update = 0.2 * width**0.5  # for a square matrix, and for the embedding
        changes |= {
            "momentum=0.8": {"optimizer.momentum": 0.8},
            "momentum=0.98": {"optimizer.momentum": 0.98},
            "ns_steps=3": {"optimizer.ns_steps": 3},
            "Polar Express": {"optimizer.coefficients": "polar_express"},
            "NorMuon": {"optimizer": "normuon_adamw"},
            "scaling=spectral": {
                "optimizer.scaling": "spectral",
                LR: round(muon[LR] * same_update, 6),
                LR_SCALE: round(muon[LR_SCALE] / same_update, 6),
            },
            "weight_decay=0.1": {"optimizer.weight_decay": 0.1},
            "weight_decay=0.1, cautious": {"optimizer.weight_decay": 0.1, "optimizer.cautious": True},
        }
    return [Result(name, muon | change, muon) for name, change in changes.items()]


def main() -> None:
    study = Study(__file__, __doc__)
    short, _, long = study.size.steps
    adamw = [result for width in study.size.widths for result in against_adamw(study, width)]
    muon = [Result("Muon", result.baseline, result.baseline) for result in adamw]
    results = [*muon, *adamw, *variants(study, short), *variants(study, long)]
    write_csv(study, "results.csv", [line_of(study, result) for result in results])
    probe_adamws_defaults(study, adamw[-1].arm)
    write_runs(study, list(muon[0].arm))
    plot_by_tokens(study, "Muon", adamw)
    plot_differences(study, variants(study, short))


if __name__ == "__main__":
    main()
