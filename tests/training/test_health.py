"""Only a healthy state is saved, and a diverged run fails."""

import math
import shutil
from dataclasses import replace

import pytest

from mdlm.errors import Diverged
from mdlm.reports import find_runs
from mdlm.training.loader import BatchLoader
from tests.checkpoint.test_resume import saved_steps
from tests.toys import train, train_as_typed, weights_of


@pytest.fixture(scope="module")
def healthy(tmp_path_factory):
    run = tmp_path_factory.mktemp("healthy")
    train(run, "trainer.steps=2", "save.every=1", "lr_schedule=constant")
    return run


@pytest.mark.parametrize(
    "keys", ["optimizer.lr=1e12", "optimizer.lr=1e3 trainer.ema_decay=0.99", "optimizer.lr=30"]
)
def test_wrecked_weights_never_replace_good_ones(healthy, tmp_path, keys):
    run = shutil.copytree(healthy, tmp_path / "run")
    with pytest.raises(Diverged, match="last healthy checkpoint"):
        train_as_typed(f"run_dir={run}", "trainer.steps=6", "allow_changes=true", *keys.split())
    assert saved_steps(run / "checkpoints") == [1, 2]
    assert weights_of(run) == weights_of(healthy)
    assert find_runs(tmp_path)[0].status == "diverged"


def test_after_diverging_a_run_goes_on_as_if_it_had_not(healthy, tmp_path):
    wrecked, plain = (shutil.copytree(healthy, tmp_path / name) for name in ("wrecked", "plain"))
    with pytest.raises(Diverged):  # a stop right after the step that does the harm
        train_as_typed(
            f"run_dir={wrecked}",
            "trainer.steps=4",
            "optimizer.lr=1e12",
            "allow_changes=true",
            "trainer.max_hours=1e-9",
        )
    train_as_typed(f"run_dir={wrecked}")
    train_as_typed(f"run_dir={plain}", "trainer.steps=4", "save.every=null")
    assert weights_of(wrecked) == weights_of(plain)


def test_a_short_run_of_skipped_steps_is_a_failure(tmp_path):
    with pytest.raises(Diverged, match="not finite"):
        train(tmp_path, "optimizer.lr=1e12")
    assert not (tmp_path / "model").exists() and not saved_steps(tmp_path / "checkpoints")


@pytest.mark.parametrize("step", [1, 4])
def test_one_bad_batch_is_no_divergence(tmp_path, monkeypatch, step):
    def poisoned(feed, number):
        made = batches(feed, number)
        return (
            [replace(batch, weights=batch.weights * math.nan) for batch in made] if number == step else made
        )

    batches = BatchLoader.batches
    monkeypatch.setattr(BatchLoader, "batches", poisoned)
    assert train(tmp_path, "trainer.steps=4")["finished"]
