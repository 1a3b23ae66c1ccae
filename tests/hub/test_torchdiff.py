"""Repos that hold TorchDiff's files, as it uploads them, and `torchdiff-train --repo_id`."""

import shutil

import pytest

import mdlm
from mdlm.compat import checkpoints
from mdlm.compat.train import translate
from mdlm.errors import UserError
from mdlm.interop.remote import checkpoint_steps
from mdlm.tracking import read_metrics
from tests.checkpoint.runs import train
from tests.compat.running import run, write_shards
from tests.hub.loopback import Repo
from tests.toys import weights_of

pytestmark = pytest.mark.slow


@pytest.fixture
def old(hub, shared_data, tmp_path):
    """The repo me/old, with steps 900 and 2500."""
    folder = shared_data / "torchdiff_checkpoint"
    weights = (folder / "model_step_2500.safetensors").read_bytes()
    hub.repos["models", "me/old"] = repo = Repo()
    repo.commit(
        {
            "config.json": (folder / "config.json").read_bytes(),
            "checkpoints/step_900.safetensors": weights.replace(b'"step":"2500"', b'"step":"0900"'),
            "checkpoints/step_2500.safetensors": weights,
            "checkpoints/optim_step_2500.pt": b"pickle",
        }
    )
    write_shards(tmp_path / "data", "a.bin")
    return repo


def test_a_repo_gives_its_latest_step_whatever_the_cache_holds(hub, old, tmp_path):
    for name in ("checkpoints/step_900", "step_900", "/gone/model_step_900"):
        assert checkpoints.find(f"{name}.safetensors", "me/old").config.step == 900
    assert not [request for request in hub.requests if "2500" in request]
    assert mdlm.load("me/old").origin["step"] == checkpoints.find("me/old").config.step == 2500
    keys = "data.path=data data.vocab_size=96 data.mask_id=95 model=torchdiff model.dim=32 model.heads=3"
    keys += " model.head_dim=16 model.ff_dim=56 objective=mdlm resume_from=me/old trainer.steps=2501"
    train("run", *keys.split())
    assert [record["step"] for record in read_metrics(tmp_path / "run")] == [2501]
    assert not [request for request in hub.requests if "optim" in request]

    with pytest.raises(UserError, match="here or in me/old"):
        checkpoints.find("step_9.safetensors", "me/old")
    old.commit(old.files | {"checkpoints/block_1_step_5.safetensors": b""})
    with pytest.raises(UserError, match=r"several models: \S+block_1_step_5.*hf download me/old"):
        mdlm.load("me/old")


def test_machine_after_machine_goes_on_by_torchdiffs_names(hub, old, tmp_path):
    flags, before = "--data_dir data --batch_size 2 --seq_len 12 --decay_steps 1", old.files

    def on_a_new_machine(step, last, more=""):
        for folder in ("checkpoints", "home"):
            shutil.rmtree(folder, ignore_errors=True)
        named = f"--checkpoint checkpoints/step_{step}.safetensors"
        run(f"{flags} --repo_id me/old {named} --total_steps {last} {more}")

    on_a_new_machine(2500, 2501)
    on_a_new_machine(2501, 2502, "--lr 1e-3")
    assert old.files == before
    assert checkpoint_steps(hub.files("me/old-mdlm")) == [2501, 2502]
    assert hub.files("me/old-mdlm")["model.safetensors"] == weights_of("checkpoints")
    assert [record["step"] for record in read_metrics(tmp_path / "checkpoints")] == [2501, 2502]
    with pytest.raises(UserError, match=r"me/old-mdlm has gone on past step 2501.*Name step 2502"):
        on_a_new_machine(2501, 2503)
    keys = translate(f"{flags} --checkpoint me/old-mdlm".split()).keys
    assert str(keys["resume_from"]) == "me/old-mdlm"


def test_where_a_run_uploads(hub, old, monkeypatch):
    def keys(flags):
        found = translate(f"--data_dir data {flags}".split()).keys
        return found["hub.repo_id"], "save.keep" in found

    assert keys("--repo_id me/new") == ("me/new", False)
    assert keys("--repo_id me/old --train_block 1") == ("me/old-block-1", False)
    monkeypatch.setenv("HF_REPO_ID", "me/old")
    assert keys("") == ("me/old-mdlm", False)
    monkeypatch.setenv("HF_TOKEN", "")
    assert keys("hub.repo_id=null") == ("null", True)
    with pytest.raises(UserError, match="needs a token"):
        keys("")
