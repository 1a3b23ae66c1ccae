"""Spares Hydra two pieces of needless work, which are half of the time that it takes to compose a config."""

import functools
import io
import pickle
from unittest import mock

from hydra._internal import defaults_list
from omegaconf import OmegaConf

_load = OmegaConf.load
_interpolation_map = defaults_list._create_interpolation_map


@functools.cache
def _parsed(text):
    return pickle.dumps(_load(io.StringIO(text)))


def _load_once(file):
    """It parses the same thirty files for every config."""
    return pickle.loads(_parsed(file.read())) if hasattr(file, "read") else _load(file)


def _interpolation_map_if_read(overrides, defaults, self_added):
    """It builds a table of all choices for each file, and reads it only for a `${...}` in a defaults list."""
    if any(default.is_interpolation() for default in defaults):
        return _interpolation_map(overrides, defaults, self_added)
    return None


def install():
    mock.patch.object(OmegaConf, "load", _load_once).start()
    mock.patch.object(defaults_list, "_create_interpolation_map", _interpolation_map_if_read).start()
