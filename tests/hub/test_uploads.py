"""Runs that upload to a Hub on the loopback interface, and continue from it, through the real client."""

import json
import re
import shutil
import threading
from pathlib import Path
from unittest import mock

import pytest
import torch
from huggingface_hub.utils import validate_repo_id

import mdlm
from mdlm.checkpoint import folders
from mdlm.config.settings import HubSettings
from mdlm.core.hub_client import arm_repo
from mdlm.errors import UserError
from mdlm.hub import uploader
from mdlm.interop.remote import checkpoint_steps
from mdlm.sweeps import settings
from mdlm.tracking import read_metrics
from mdlm.training.stopping import SIGNAL
from mdlm.training.trainer import Trainer
from tests import toys
from tests.checkpoint.runs import train
from tests.checkpoint.test_resume import first_steps
from tests.hub.loopback import DROP, DROP_ANSWER, READ_TOKEN, SIGNATURE, TOKEN, Repo
from tests.toys import config_of, weights_of

REPO = "hub.repo_id=me/model"
COMMIT = "POST /api/models/me/model/commit"


def steps_in(hub):
    return sorted(checkpoint_steps(hub.files("me/model")))


def steps_here(run_dir):
    return sorted(map(folders.step_of, folders.finished(Path(run_dir, "checkpoints"))))


def losses(run_dir):
    return [(record["step"], record["train/loss"]) for record in read_metrics(Path(run_dir))]


def train_watched(run_dir, *overrides, after_step):
    """Train, and call `after_step(trainer, step)` once each step is logged and saved."""
    run_step = Trainer.run_step

    def watched(trainer, step):
        run_step(trainer, step)
        after_step(trainer, step.number)

    with mock.patch.object(Trainer, "run_step", watched):
        return train(run_dir, *overrides)


def stopped_at(last, run_dir, *overrides):
    def signal_during_last_step(trainer, step):
        if step == last - 1:
            trainer.stop.note_signal()

    assert train_watched(run_dir, *overrides, after_step=signal_during_last_step)["stopped_by"] == SIGNAL
    assert steps_here(run_dir) == [last]


@pytest.mark.slow
def test_a_new_machine_continues_through_every_kind_of_failure(hub, said):
    train("unbroken")
    hub.faults = {
        "repos/create": [503, DROP],
        "PUT /blobs": [500, DROP, 429],
        COMMIT: [429, 502, DROP, DROP_ANSWER],
    }
    stopped_at(3, "first", REPO)
    assert hub.repos["models", "me/model"].private
    assert len(hub.repos["models", "me/model"].commits) == 2  # the lost answer's commit was not repeated
    ids = torch.arange(8)[None]
    assert torch.equal(mdlm.load("me/model").logits(ids), mdlm.load("first").logits(ids))
    train("branch", "hub.repo_id=null", "resume_from=me/model")
    assert weights_of("branch") == weights_of("unbroken")

    shutil.rmtree("home")  # the client's cache
    hub.faults |= {"GET .*shard": [DROP, 503], "HEAD .*index": [500], "GET /api/models/me/model$": [429]}
    train("second", REPO, "save.every=1", "save.best=false")
    assert not any(hub.faults.values())
    assert hub.files("me/model")["model.safetensors"] == weights_of("second") == weights_of("unbroken")
    assert losses("second") == losses("unbroken")
    assert {"README.md", "modeling_mdlm.py"} <= hub.files("me/model").keys()
    assert hub.files("me/model")["run/metrics.jsonl"] == Path("second/metrics.jsonl").read_bytes()
    assert first_steps("second") == [1, 4]
    assert steps_in(hub) == steps_here("second") == [5, 6]
    assert torch.equal(mdlm.load("me/model").logits(ids), mdlm.load("unbroken").logits(ids))

    train("first")  # the first machine is behind the repo
    assert losses("first") == losses("unbroken")
    printed = said()
    assert "Downloading step 6" in printed and "(HTTP 429: Refused). Trying again in 55 s" in printed
    stored = [file.read_bytes() for run in ("first", "second") for file in Path(run).rglob("*.*")]
    everything = b"".join([printed.encode(), *stored, *hub.files("me/model").values()])
    assert b"/blobs/" in everything
    assert TOKEN.encode() not in everything and SIGNATURE.encode() not in everything


@pytest.mark.slow
def test_training_does_not_wait_for_an_upload_and_spares_its_files(hub):
    uploading, trained, seen = threading.Event(), threading.Event(), []

    def hold():
        uploading.set()
        trained.wait(120)

    def after_step(trainer, step):
        assert uploading.wait(120)
        if step == 6:
            seen.extend([steps_here("run"), steps_in(hub)])
            trained.set()

    hub.faults = {"preupload": [hold]}
    keys = ["save.every=1", "save.keep=1", "save.best=false", "hub.squash=true", "hub.private=false"]
    train_watched("run", REPO, *keys, after_step=after_step)
    assert seen == [[1, 6], []]
    assert steps_in(hub) == steps_here("run") == [6]
    repo = hub.repos["models", "me/model"]
    assert not repo.private
    assert all(checkpoint_steps(files) == [6] for files in repo.commits.values())  # the history was squashed


@pytest.mark.parametrize("fault", [401, 503])
@pytest.mark.slow
def test_failed_uploads_cost_nothing_and_are_made_up_for(hub, said, fault):
    hub.faults = {COMMIT: [fault] * 1000}
    with pytest.raises(UserError, match=f"Training is done.*HTTP {fault}.*run_dir=run` uploads the rest"):
        train("run", REPO, "save.every=2")
    assert (steps_here("run"), steps_in(hub)) == ([4, 6], [])
    # A run that has saved does not need the Hub to start.
    hub.faults = {"repos/create": [503] * 1000, "validate-yaml": [502] * 3}
    Path("run/model/README.md").write_text("A card")
    train("run", REPO, "save.every=2")
    assert "uploads will be tried as the run saves" in said()
    assert "README.md" in hub.files("me/model")
    assert steps_in(hub) == [4, 6]
    assert hub.files("me/model")["model.safetensors"] == weights_of("run")


@pytest.mark.slow
def test_a_damaged_checkpoint_is_passed_over_and_replaced(hub, said):
    train("first", REPO, "save.every=1", "save.keep=4")
    repo = hub.repos["models", "me/model"]
    whole, files = repo.files, dict(repo.files)
    shard = "checkpoints/step_0000000{}/training/shard-00001.safetensors".format
    files[shard(6)] = files[shard(6)][:-1] + b"!"
    del files[shard(5)], files["checkpoints/step_00000004/checkpoint.json"]
    repo.commit(files)
    train("second", REPO, "save.every=1", "save.keep=4")
    assert "continuing from second/checkpoints/step_00000003" in said()
    assert [repo.files[shard(step)] for step in (4, 5, 6)] == [whole[shard(step)] for step in (4, 5, 6)]

    repo.commit(
        {name: b"" if name.endswith("checkpoint.json") else file for name, file in repo.files.items()}
    )
    with pytest.raises(UserError, match="Every checkpoint in me/model is damaged"):
        train("third", REPO)


def test_the_best_checkpoint_outlives_the_machine_that_saved_it(hub):
    stopped_at(2, "first", REPO, "save.keep=1")
    repo = hub.repos["models", "me/model"]
    index = json.loads(repo.files["run/index.json"]) | {"checkpoints": {"2": 0.1}}
    repo.commit(repo.files | {"run/index.json": json.dumps(index).encode()})
    shutil.copytree("first/checkpoints", "bucket")
    with pytest.raises(UserError, match="another run's checkpoints"):  # only the repo can vouch for them
        train("second", "save.dir=bucket")
    train("second", REPO, "save.keep=1", "save.dir=bucket")
    assert steps_in(hub) == [2, 6]
    assert [step for step, _ in losses("second")] == [1, 2, 3, 4, 5, 6]


@pytest.mark.slow
def test_nothing_goes_to_a_public_repo_or_to_one_that_only_a_variable_names(hub, monkeypatch):
    hub.repos["models", "me/model"] = repo = Repo(private=False)
    for more in ("dry_run=false", "dry_run=true"):
        with pytest.raises(UserError, match=r"me/model is public.*hub.private=false"):
            train("run", REPO, more)
    monkeypatch.setenv("HF_REPO_ID", "me/model")
    repo.private = True
    toys.train("run", "trainer.steps=1")  # composed while the variable is set
    hub.faults = {"lfs-files": [lambda: setattr(repo, "private", False)], "commit": [503]}  # while it runs
    with pytest.raises(UserError, match=r"Training is done.*is public"):
        train("run", REPO, "trainer.steps=1")
    assert len(repo.commits) == 1


@pytest.mark.slow
def test_a_run_stays_within_the_quota_and_frees_only_its_own_files(hub, said):
    def wait_for_upload(trainer, step):
        while step not in steps_in(hub):
            threading.Event().wait(0.01)
        if step == 1:
            repo.tags["mine"] = repo.head

    hub.repos["models", "me/model"] = repo = Repo()
    repo.commit({"theirs.ds": b"deleted, but in the history"})
    repo.commit({})
    keys = [REPO, "save.every=1", "save.keep=1", "save.best=false", "save.background=false"]
    train("run", *keys, "dry_run=true")
    planned = 1000 * float(re.search(r"holds up to ([\d.]+) kB in total", said())[1])
    hub.quota = 1.6 * planned  # with room for the tagged checkpoint, and less than all six need
    train_watched("run", *keys, after_step=wait_for_upload)
    assert "warning" not in said()
    held = {name.split("/")[1] if "/" in name else name for name, _ in repo.large.values()}
    assert held == {"theirs.ds", "step_00000001", "step_00000006", "model.safetensors"}
    checkpoint = sum(size for name, size in repo.large.values() if "step_00000006" in name)
    assert 2 * checkpoint + len(weights_of("run")) == pytest.approx(planned, rel=0.2)

    hub.quota = 0
    with pytest.raises(UserError, match="storage quota is used up") as refusal:
        train("other", "hub.repo_id=me/other", "trainer.steps=1")
    assert "login" not in str(refusal.value)


@pytest.mark.slow
def test_commits_are_small_and_the_model_arrives_through_an_hour_of_refusals(hub, monkeypatch):
    waited = []
    monkeypatch.setattr("time.sleep", waited.append)
    monkeypatch.setattr(uploader, "FILES_PER_COMMIT", 3)  # as 95 are to the files of 64 ranks
    hub.clock, hub.commits_an_hour, hub.files_a_commit = lambda: sum(waited), 3, 3 + 4
    hub.commit_times = [0] * 3
    train("run", REPO, "trainer.steps=1")
    assert sum(waited) > 2 * 3600
    assert steps_in(hub) == [1]
    assert hub.files("me/model")["model.safetensors"] == weights_of("run")
    for files in hub.repos["models", "me/model"].commits.values():  # a reader never finds a part
        assert "config.json" not in files or "model.safetensors" in files
        assert not checkpoint_steps(files) or any("training/" in name for name in files)


def test_frequent_saves_leave_room_in_the_hours_commits():
    throttle = uploader.Throttle()
    times = [0.0]
    while times[-1] < 3600:
        times.append(times[-1] + throttle.delay(times[-1]) + 1)
    assert times[20] == 20
    assert 60 < len(times) < 100


@pytest.mark.slow
def test_a_card_is_replaced_until_someone_edits_it(hub):
    train("run", REPO, "trainer.steps=1")
    train("run", REPO, "trainer.steps=2")
    assert b"| Steps | 2 |" in hub.files("me/model")["README.md"]
    repo = hub.repos["models", "me/model"]
    repo.commit(repo.files | {"README.md": b"My own words"})
    train("run", REPO, "trainer.steps=3")
    assert repo.files["README.md"] == b"My own words"
    assert repo.files["model.safetensors"] == weights_of("run")


@pytest.mark.slow
def test_a_repo_that_holds_something_else_is_left_alone(hub):
    stopped_at(2, "mine", REPO)
    train("other", "trainer.max_hours=1e-9")
    hub.repos["models", "me/published"] = Repo()
    hub.repos["models", "me/published"].commit({"README.md": b"", "config.json": b"{}"})
    hub.requests.clear()
    with pytest.raises(UserError, match="holds another run"):
        train("other", REPO)
    with pytest.raises(UserError, match=r"(?s)in me/model was trained with.*seed: 0 -> 1.*new hub.repo_id"):
        train("fresh", REPO, "seed=1")
    with pytest.raises(UserError, match=r"holds another model \(config.json\)"):
        train("fresh", "hub.repo_id=me/published")
    assert steps_here("fresh") == []
    assert not any("commit" in request or "shard" in request for request in hub.requests)

    theirs = hub.files("me/model")  # of a run that started at the same time, and saved first
    hub.faults = {"commit": [lambda: hub.repos["models", "me/raced"].commit(theirs)]}
    with pytest.raises(UserError, match=r"Training is done.*holds another run"):
        train("other", "hub.repo_id=me/raced")
    assert hub.files("me/raced") == theirs


@pytest.mark.parametrize(
    ("token", "faults", "message"),
    [
        ("", [], "needs a token"),
        ("hf_madeUpAndExpired", [], r"HTTP 401.*hf auth login"),
        (READ_TOKEN, [], r"HTTP 403: The token \*\*\* may only read"),
        (TOKEN, [DROP] * 1000, r"failed \(RemoteProtocolError\).*hub.repo_id=null"),
    ],
)
def test_write_access_is_checked_before_training(hub, monkeypatch, token, faults, message):
    hub.repos["models", "me/model"] = Repo()
    hub.faults = {"repos/create": list(faults)}
    monkeypatch.setenv("HF_TOKEN", token)
    with pytest.raises(UserError, match=message):
        train("run", REPO)
    assert losses("run") == []


@pytest.mark.slow
def test_write_access_is_checked_before_the_corpus_is_fetched(hub, monkeypatch):
    keys = [REPO, "data.path=hf://datasets/me/corpus"]
    hub.faults = {"repos/create": [503]}  # which says nothing about access
    with pytest.raises(UserError, match="me/corpus is not on the Hub"):
        train("run", *keys)
    hub.requests.clear()
    monkeypatch.setenv("HF_TOKEN", READ_TOKEN)
    with pytest.raises(UserError, match=r"HTTP 403.*hub.repo_id=null"):
        train("run", *keys)
    assert not any("corpus" in request for request in hub.requests)


@pytest.mark.parametrize("name", ["model", "me/a--b", "me/a/b", "me/é", f"https://me:{TOKEN}@host/me/model"])
def test_a_wrong_name_is_refused_unseen(name):
    with pytest.raises(UserError, match="must be OWNER/NAME") as refusal:
        HubSettings(name, private=True, squash=False)
    assert TOKEN not in str(refusal.value)


def test_arms_get_valid_repos_and_keep_their_fingerprints():
    for name in ["seed=1", "optimizer.lr=1e-05,optimizer.betas=[0.9,0.95]", "data.path=../é/*", "a=1," * 50]:
        validate_repo_id(arm_repo("me/model", name, "0ee49a9f74"))
    config = config_of(REPO)
    without = {key: value for key, value in config.items() if key != "hub"}
    assert settings.fingerprint(config, []) == settings.fingerprint(without, [])
