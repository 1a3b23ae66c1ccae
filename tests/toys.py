"""Tiny models and runs, and the plain formulas that the tests compare against."""

import copy
import functools
import itertools
import math
import os
import sys
from pathlib import Path

import numpy as np
import torch

from mdlm.config.command import compose
from mdlm.config.overrides import TRAIN_LITERAL_KEYS, typed_values
from mdlm.config.stored import holds_run
from mdlm.loss import ChunkedCrossEntropy, Scorer
from mdlm.models import Transformer
from mdlm.parallel.world import DistContext
from mdlm.rows import Rows
from mdlm.training import fit
from mdlm.training.build import build_trainer, choose_plan
from mdlm.training.resolve import resolve
from mdlm.training.spec import make_spec
from mdlm.vocabulary import Vocabulary

CPU = DistContext(torch.device("cpu"))
ROOT = Path(__file__).resolve().parents[1]
TINY = """recipe=shakespeare model.dim=16 model.layers=2 model.heads=2 model.ff_dim=22 trainer.seq_len=16
    trainer.batch_size=6 trainer.steps=6 trainer.log_every=1 trainer.eval_tokens=112 trainer.eval_draws=2
    trainer.prompts=[] optimizer.lr=0.007 lr_schedule.warmup_steps=2 hardware=cpu
    hardware.precision=fp32""".split()  # noqa: SIM905


def toy_model(size=5, mask_id=None, sharpness=1.0, **settings):
    vocabulary = Vocabulary(size, size if mask_id is None else mask_id)
    model = Transformer(vocabulary, **{"dim": 16, "layers": 2, "heads": 2, "ff_dim": 24} | settings)
    model.initialise(seed=1)
    with torch.no_grad():
        model.embedding.weight *= 12 * sharpness  # so that predictions differ, and depend on the context
    return model


def scorer_of(model):
    return Scorer(model, ChunkedCrossEntropy())


def rows_of(tokens, **arrays):
    tokens = np.atleast_2d(tokens)
    return Rows(tokens, **{"loss_mask": np.ones(tokens.shape, bool)} | arrays)


@torch.no_grad()
def enumerated_nelbo(model, row, block_size=None, loss_mask=None):
    return float(differentiable_nelbo(model, row, block_size, loss_mask))


def differentiable_nelbo(model, row, block_size=None, loss_mask=None):
    """Total nats: every non-empty mask of every block, each a forward pass on the row up to that block."""
    total, block_size = 0.0, block_size or len(row)
    for start in range(0, len(row), block_size):
        clean = torch.tensor(row[: start + block_size])
        block = torch.arange(len(clean)) // block_size
        sees = (block[None, :] <= block[:, None])[None, None]
        free = [i for i in range(start, len(clean)) if loss_mask is None or loss_mask[i]]
        for k in range(1, len(free) + 1):
            for chosen in map(list, itertools.combinations(free, k)):
                noisy = clean.clone()
                noisy[chosen] = model.vocabulary.mask_id
                log_probs = model.logits(model(noisy[None], mask=sees))[0].log_softmax(-1)
                total -= log_probs[chosen, clean[chosen]].sum().double() / (k * math.comb(len(free), k))
    return total


def assert_close(found, expected, tolerance, name):
    assert (found - expected).float().norm() <= tolerance * expected.float().norm(), name


def arguments(*overrides):
    """TINY, less the keys that `overrides` set or replace."""
    overrides = [str(override) for override in overrides]
    typed = {override.partition("=")[0] for override in overrides}
    if typed & {"trainer.epochs", "trainer.tokens"}:
        typed.add("trainer.steps")
    if any(override.startswith("init_from=") and override.endswith("encoder") for override in overrides):
        typed |= {"model.dim", "model.layers", "model.heads", "model.ff_dim"}
    if "recipe" in typed:
        typed.add("optimizer.lr")
    return [default for default in TINY if default.partition("=")[0] not in typed] + overrides


def config_as_typed(*overrides):
    """Composing is half of a tiny run's time, so new runs that differ only in their folder share it."""
    run_dir = typed_values(overrides).get("run_dir")
    if run_dir == "null" or (run_dir and holds_run(run_dir)) or "${" in str(overrides):
        return compose("train", overrides, TRAIN_LITERAL_KEYS)
    others = tuple(word for word in overrides if not word.startswith("run_dir="))
    return copy.deepcopy(_composed(others)) | {"run_dir": run_dir}


@functools.cache
def _composed(overrides):
    return compose("train", overrides, TRAIN_LITERAL_KEYS)


def config_of(*overrides):
    return config_as_typed(*arguments(*overrides))


def spec_from(config, overrides=("recipe=shakespeare",)):
    resolved = resolve(config, list(overrides))
    return make_spec(resolved.config, resolved.corpus)


def full_size_spec(*overrides):
    return spec_from(config_as_typed(*overrides), overrides)


def spec_of(*overrides):
    return full_size_spec(*arguments(*overrides))


def trainer_from(spec, world=CPU, **options):
    """Without callbacks, for a test that takes the steps itself."""
    return build_trainer(spec, world, choose_plan(spec, world), **options)


def trainer_of(*overrides):
    return trainer_from(spec_of(*overrides))


def train(run_dir, *overrides):
    """A tiny run in this process."""
    return train_as_typed(*arguments(f"run_dir={run_dir}", *overrides))


def command_line(*overrides, launcher=()):
    return [sys.executable, *launcher, "-m", "mdlm.train", *arguments(*overrides)]


def environment(**variables):
    return os.environ | {"PYTHONPATH": str(ROOT)} | variables


def weights_of(run_dir):
    return (Path(run_dir) / "model" / "model.safetensors").read_bytes()


def train_as_typed(*overrides):
    """The run of exactly this command line, in this process."""
    return fit.train(config_as_typed(*overrides), list(overrides))
