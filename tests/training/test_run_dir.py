"""A run reads, replaces and deletes only its own files, and what it stores is verified."""

import json
import logging
import resource
import shutil
import sys
import tracemalloc
from pathlib import Path

import pytest
import torch
import yaml

import mdlm
import mdlm.train
from mdlm.checkpoint import folders
from mdlm.core import console
from mdlm.errors import UserError
from mdlm.export import export
from mdlm.interop.locate import locate
from mdlm.interop.release import write_release
from mdlm.tracking import LocalTracker, Run, read_metrics
from tests.checkpoint.test_resume import flip_a_bit, saved_steps
from tests.toys import ROOT, arguments, train, train_as_typed, weights_of

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """A project whose run `mine` has finished, with a relative path to its data and options of its own."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(project := tmp_path_factory.mktemp("project"))
        Path("book.txt").write_text("To be, or not to be. " * 100)
        keys = "data.path=book.txt masking=clipped lr_schedule=linear trainer.steps=4 save.every=2"
        train(
            "mine",
            *keys.split(),
            "data.allow_overlap=true",
            "trainer.prompts=[To]",
            "trainer.sample_length=2",
        )
    return project


@pytest.fixture(autouse=True)
def project(original, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(original, tmp_path / "project"))
    monkeypatch.setattr(sys, "path", list(sys.path))


def plant(*names):
    for name in map(Path, names):
        name.parent.mkdir(parents=True, exist_ok=True)
        name.write_text("someone's")
    return lambda: all(Path(name).read_text() == "someone's" for name in names)


def test_a_moved_folder_gives_its_own_weights():
    shutil.move("mine", "old")
    shutil.rmtree("old/checkpoints")
    Path("old/.saved_in").write_text(str(Path("mine/checkpoints").absolute()))  # as release 0.1.0 left it
    train("mine", "seed=1", "save.dir=bucket")
    assert locate("old") == Path("old/model")
    config = yaml.safe_load(Path("old/config.yaml").read_text())
    config["save"]["dir"] = "bucket"
    Path("old/config.yaml").write_text(yaml.safe_dump(config))
    assert locate("old") == Path("old/model")


def test_two_runs_never_share_their_checkpoints():
    train("a", "save.dir=bucket", "trainer.steps=2")
    shutil.copytree("a", "copy")
    for second in ("b", "copy", "elsewhere/a"):
        with pytest.raises(UserError, match="holds the checkpoints of the run in"):
            train(second, "save.dir=bucket")
    shutil.rmtree("a")
    for keys in (["save.dir=bucket"], ["save.dir=mine/checkpoints"]):
        with pytest.raises(UserError, match="another run's checkpoints"):
            train("b", *keys)
    train("b", "save.dir=bucket", "resume_from=bucket", "trainer.steps=3")
    assert saved_steps(Path("bucket")) == [2, 3]


def test_other_peoples_files_outlive_a_run(caplog):
    intact = plant(
        "mine/checkpoints/step_00000010/weights.pt",
        "mine/checkpoints/step_00000002/notes.txt",
        "mine/checkpoints/.download.partial/file",
        "mine/samples/step_00000500.txt",
        "mine/samples/step_00000006.txt",
        "mine/model/model-lora.safetensors",
    )
    with pytest.raises(UserError, match="step_00000010 holds files that this run did not write"):
        train_as_typed("run_dir=mine", "trainer.steps=10")
    plant("mine/model/tokenizer_config.json")
    train_as_typed("run_dir=mine", "trainer.steps=6")
    assert intact()
    assert Path("mine/model/tokenizer_config.json.old").read_text() == "someone's"
    assert saved_steps(Path("mine/checkpoints")) == [4, 6]
    assert Path("mine/samples/step_00000006_new.txt").exists()
    assert mdlm.load("mine").origin["step"] == 6


@pytest.mark.parametrize(
    "name", ["modeling_mdlm.py", "config.json", "tokenizer_config.json", "model.safetensors"]
)
def test_an_export_keeps_added_files_and_refuses_to_revert_edited_ones(name):
    export("mine", "release", "float32")
    added = plant("release/model-fp16.safetensors", "release/model.safetensors.bak")
    export("mine", "release", "bfloat16")
    assert added() and mdlm.load("release")
    edited = plant(f"release/{name}")
    with pytest.raises(UserError, match=f"{name} has been edited"):
        export("mine", "release", "float32")
    assert edited()


def test_an_export_of_the_first_release_is_replaced_and_its_edits_are_kept():
    shutil.copytree(ROOT / "tests/released/v1/export", "release")
    plant("release/rope.py")
    export("mine", "release", "float32")
    assert Path("release/rope.py.old").read_text() == "someone's"
    assert Path("release/model.safetensors").read_bytes() == weights_of("mine")


@pytest.mark.parametrize("moves", [0, 3, 6])
def test_an_interrupted_replacement_is_completed_by_the_next_reader(moves, monkeypatch):
    def move_or_die(*paths):
        if next(left, None) is None:
            raise KeyboardInterrupt
        move(*paths)

    export("mine/checkpoints/step_00000002", "release", "float32")
    left, move = iter(range(moves)), shutil.move
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(shutil, "move", move_or_die)
        write_release(Path("mine/model"), Path("release"), torch.float32)
    assert mdlm.load("release").origin["step"] == 4
    assert Path("release/model.safetensors").read_bytes() == weights_of("mine")


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json", "config.json"])
def test_a_flipped_bit_in_a_model_is_noticed(name):
    export("mine", "release", "float32")
    for folder, named in (("release", "release"), ("mine/model", "mine")):
        flip_a_bit(Path(folder, name))
        with pytest.raises(UserError, match=f"{name} (differs|cannot be read)"):
            export(named, "again", "float32")
    if name == "model.safetensors":
        with pytest.raises(UserError, match=r"release is damaged"):
            train("tuned", "init_from=release")


def test_a_failed_final_write_leaves_the_old_model():
    limits, before = resource.getrlimit(resource.RLIMIT_FSIZE), weights_of("mine")
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 2, limits[1]))
    try:
        with pytest.raises(UserError, match=r"final model could not be written.*too large"):
            train_as_typed("run_dir=mine")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert weights_of("mine") == before and mdlm.load("mine/model")


def test_a_stopped_run_and_its_export_say_that_they_are_unfinished(monkeypatch, caplog):
    monkeypatch.setattr(console, "start_logging", lambda: None)
    monkeypatch.setattr(sys, "argv", ["mdlm", "run_dir=mine", "trainer.steps=900", "trainer.max_hours=1e-9"])
    with pytest.raises(SystemExit, match="75"):
        mdlm.train.main()
    export("mine", "early", "float32")
    export("early", "again", "float32")
    assert caplog.text.count("unfinished: its weights are from step 5 of 900") == 2
    assert "unfinished" in Path("again/README.md").read_text()
    export("mine/model", "final", "float32")
    assert "unfinished" not in (card := Path("final/README.md").read_text()) and "steps: 4\n" in card


def test_a_run_continues_from_another_folder_with_keys_of_its_own_options(original, monkeypatch, caplog):
    monkeypatch.chdir("..")
    with caplog.at_level(logging.INFO):
        train_as_typed("run_dir=project/mine", "trainer.steps=5", "lr_schedule.floor=0", "dry_run=true")
        assert len(read_metrics(Path("project/mine"))) == 4
        train_as_typed(
            "run_dir=project/mine", "trainer.steps=14", "masking.low=0.2", "allow_changes=[masking]"
        )
    config = yaml.safe_load(Path("project/mine/config.yaml").read_text())
    assert Path(config["data"]["path"]).samefile("project/book.txt")
    assert config["objective"]["schedule"]["low"] == 0.2
    rates = [record["train/lr"] for record in read_metrics(Path("project/mine"))]
    assert f"learning rate {rates[4]:.3g} at step 5" in caplog.text
    assert f"{rates[-1]:.3g} at step 14" in caplog.text
    assert f"jumps {rates[4] / rates[3]:.1f}-fold" in caplog.text


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("run_dir=mine seed=1", "seed: 0 -> 1"),
        ("run_dir=mine resume_from=other", "name a new run_dir"),
        ("run_dir=mine/model", "holds a curves.png that no run wrote"),
        ("init_from=mine model.ff_dim=8", "of another shape"),
        ("trainer.prompts=[a_prompt_of_twenty_bytes]", "fills the whole context"),
        (
            "data.path=hf://datasets/some/corpus data.tokenizer=bytes data.vocab_size=99",
            "less than the 257 ids",
        ),
        ("hardware.attention=flex", "hardware.attention=flex does not work"),
        ("hardware=h100 hardware.sdpa=flash4", r"pip install '.\[flash4\]'"),
    ],
)
def test_a_dry_run_refuses_what_the_run_would(keys, message):
    plant("mine/model/curves.png")
    words = keys.split() if keys.startswith("run_dir=mine ") else arguments(*keys.split())
    with pytest.raises(UserError, match=message):
        train_as_typed(*words, "dry_run=true")


def test_the_best_starts_anew_with_other_validation_data():
    Path("hard.txt").write_text("0123456789" * 30)
    keys = ["data.val_path=hard.txt", "trainer.eval_every=1", "save.keep=1", "save.every=null"]
    train_as_typed("run_dir=mine", "trainer.steps=7", *keys, "allow_changes=[data]")
    *_, old, first, second, last = (record.get("val/nelbo") for record in read_metrics(Path("mine")))
    best = min(zip((first, second, last), (5, 6, 7), strict=True))
    assert old < best[0] and best[1] != 7
    assert saved_steps(Path("mine/checkpoints")) == [best[1], 7]
    assert folders.Manifest.read(Path(f"mine/checkpoints/step_{best[1]:08}")).nelbo == best[0]


def test_metrics_that_were_saved_in_another_encoding_are_not_erased():
    metrics = Path("mine/metrics.jsonl")
    metrics.write_bytes(saved := metrics.read_text().encode("utf-16"))
    train_as_typed("run_dir=mine", "trainer.steps=5")
    assert Path("mine/metrics.jsonl.old").read_bytes() == saved


def test_a_long_record_is_continued_in_flat_memory(tmp_path):
    def peak(lines):
        record = read_metrics(Path("mine"))[-1]
        text = "".join(json.dumps(record | {"step": step + 1}) + "\n" for step in range(lines))
        (tmp_path / "metrics.jsonl").write_text(text)
        tracker = LocalTracker()
        tracemalloc.start()
        tracker.open(Run("id", "name", None, [], {}, tmp_path, lines - 5))
        found = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert (tmp_path / "metrics.jsonl").read_text().count("\n") == lines - 5
        assert tracker.curves.series("train/loss")[0][[0, -1]].tolist() == [1, lines - 5]
        return found

    assert peak(6000) < 1.5 * peak(2005)
