import gc
import os
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import settings

from tests import quick_hydra

# The suite runs one worker to a core.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.pop("HF_REPO_ID", None)  # or jobs and TorchDiff's commands would name the developer's own repo

gc.set_threshold(50_000)  # a full collection walks through all that torch and transformers have imported

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
quick_hydra.install()


def pytest_collection_finish():
    gc.freeze()


def pytest_sessionfinish():
    gc.unfreeze()  # or Triton would report the frozen objects as leaks


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["MDLM_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def shared_data():
    """Public files that are too large, or not ours, to keep in the repository."""
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the public test files are not in ../shared/data")
    return folder


@pytest.fixture(scope="session", autouse=True)
def no_curves():
    """Drawing them is half of a tiny run's time. Runs that are started as commands still do."""
    with mock.patch("mdlm.tracking.curves.draw_curves"):
        yield
