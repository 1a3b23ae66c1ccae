import sys

import pytest

from tests.toys import TINY


@pytest.fixture
def no_typed_shape(monkeypatch):
    monkeypatch.setattr("tests.toys.TINY", [key for key in TINY if not key.startswith("model.")])


@pytest.fixture
def without_mdlm(tmp_path_factory, monkeypatch):
    """Calls a function of transformers while this package cannot be imported."""
    modules = tmp_path_factory.getbasetemp() / "modules"  # the same for all tests, since Python remembers it
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(modules))
    monkeypatch.syspath_prepend(modules)

    def call(function, *arguments, **keywords):
        with monkeypatch.context() as patch:
            for name in [name for name in sys.modules if name.partition(".")[0] == "mdlm"]:
                patch.setitem(sys.modules, name, None)
            return function(*arguments, **keywords)

    return call
