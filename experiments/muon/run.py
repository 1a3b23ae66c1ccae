"""Muon against AdamW, each at its best learning rate, and then Muon's settings one at a time.

python -m experiments.muon.run cpu hydra/launcher=joblib
"""

from experiments.study import Study

AT_MUONS_RATE = [
    "optimizer.momentum=0.8,0.9,0.98",
    "optimizer.ns_steps=3",
    "optimizer.coefficients=polar_express",
    "optimizer=normuon_adamw",
    "optimizer.weight_decay=0.1 optimizer.cautious=false,true",  # the default decay is too small to tell
]


def main() -> None:
    study = Study(__file__, __doc__)
    rate = study.tune("optimizer=muon_adamw", study.size.rate)
    study.tune("optimizer=adamw", study.size.rate / 2)
    for arms in AT_MUONS_RATE:
        study.sweep(f"{arms} optimizer.lr={rate}")
    # The learning rate at which these rules give a square matrix the baseline's update.
    study.sweep(f"optimizer.scaling=original,spectral optimizer.lr={rate * 0.2 * study.size.width**0.5:.2g}")
    study.report()


if __name__ == "__main__":
    main()
