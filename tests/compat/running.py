"""Runs what torchdiff-train would, in this process."""

import numpy as np

from mdlm.compat.train import translate
from mdlm.config.command import compose
from mdlm.config.overrides import TRAIN_LITERAL_KEYS
from mdlm.training import fit


def write_shards(folder, *names, tokens=4000):
    for number, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        np.random.default_rng(number).integers(60, size=tokens).astype(np.uint16).tofile(folder / name)
    return folder


def config_of(flags):
    command = translate(flags.split())
    return compose(command.name, command.overrides, TRAIN_LITERAL_KEYS)


def run(flags):
    overrides = translate([*flags.split(), "hardware.device=cpu", "hardware.precision=fp32"]).overrides
    return fit.train(compose("train", overrides, TRAIN_LITERAL_KEYS), overrides)
