"""Muon against AdamW, each at its best rate, and then Muon's settings one at a time.

python -m experiments.muon.run cpu hydra/launcher=joblib
"""

from experiments.study import Study

AT_MUONS_RATE = [
    "optimizer.momentum=0.8,0.9,0.98",
    "optimizer.ns_steps=3,8",
    "optimizer.coefficients=polar_express",
    "optimizer=normuon_adamw",
    "optimizer.weight_decay=0.1 optimizer.cautious=false,true",  # the default decay is too small to tell
]
# These change the size of the update, so each gets a rate of its own.
AT_THEIR_OWN_RATE = ["optimizer.scaling=original", "optimizer.scaling=spectral"]


def main() -> None:
    study = Study(__file__, __doc__)
    rate = study.tune("optimizer=muon_adamw", study.size.rate)
    study.tune("optimizer=adamw", study.size.rate / 2)
    for arms in AT_MUONS_RATE:
        study.sweep(f"{arms} optimizer.lr={rate}")
    for arm in AT_THEIR_OWN_RATE:
        study.sweep(f"{arm} optimizer.lr={study.tune(arm, 2 * rate, seeds='seed=0')}")
    study.report()


if __name__ == "__main__":
    main()
