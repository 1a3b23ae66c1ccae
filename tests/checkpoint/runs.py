"""Tiny runs for tests that make many of them. Composing the config is over half of such a run's time."""

import copy
import functools
import re

from omegaconf import OmegaConf

from mdlm.config.command import compose
from mdlm.config.overrides import TRAIN_LITERAL_KEYS
from mdlm.training import fit
from tests import toys

# Keys that choose no option and that no other key refers to, so that they can be set after composing
_PLAIN = re.compile(
    r"(run_dir|init_from|resume_from|resume_optimizer|allow_changes|dry_run|seed|optimizer\.lr|data\.path"
    r"|(save|hub|trainer)\.\w+)="
)


@functools.cache
def _composed(words):
    return compose("train", words, TRAIN_LITERAL_KEYS)


def config_as_typed(words):
    """Return what `compose` would for these overrides."""
    config = copy.deepcopy(_composed(tuple(word for word in words if not _PLAIN.match(word))))
    plain = OmegaConf.from_dotlist([word for word in words if _PLAIN.match(word)])
    for key, value in OmegaConf.to_container(plain).items():
        config[key] = config[key] | value if isinstance(value, dict) else value
    return config


def train_as_typed(*words):
    return fit.train(config_as_typed(words), list(words))


def train(run_dir, *overrides):
    return train_as_typed(*toys.arguments(f"run_dir={run_dir}", *overrides))


def spec_of(*overrides):
    words = toys.arguments(*overrides)
    return toys.spec_from(config_as_typed(words), words)
