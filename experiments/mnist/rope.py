"""RoPE along the sequence against RoPE along lines and columns, in short runs that are paired by seed.

python -m experiments.mnist.rope DATA
"""

import argparse
import json
from pathlib import Path

import mdlm
from mdlm.reports import estimate

KEYS = """recipe=mnist_laptop hardware=cpu hardware.precision=fp32 hardware.compile=false model.layers=2
    trainer.steps=150 trainer.batch_size=4 trainer.eval_tokens=78500 trainer.samples_per_class=0"""
ARMS = [(2, 20), (1, 100), (1, 10_000)]  # axes and θ; the others are compared with the first
SEEDS = range(6)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="as data.path")
    data = parser.parse_args().data

    def nelbo(axes: int, theta: int, seed: int) -> float:
        keys = [*KEYS.split(), f"model.rope_axes={axes}", f"model.rope_theta={theta}", f"seed={seed}"]
        keys += [f"data.path={data}", f"run_dir=multirun/mnist_rope/{axes}_{theta}_{seed}"]
        return mdlm.fit(*keys).metrics["val/nelbo"]

    nelbos = {arm: [nelbo(*arm, seed) for seed in SEEDS] for arm in ARMS}
    results = [
        {
            "axes": axes,
            "theta": theta,
            "nelbo": values,
            "difference": vars(estimate(a - b for a, b in zip(values, nelbos[ARMS[0]], strict=True))),
        }
        for (axes, theta), values in nelbos.items()
    ]
    Path(__file__).with_name("rope.json").write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
