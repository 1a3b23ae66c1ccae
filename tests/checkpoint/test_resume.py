import errno
import json
import os
import resource
import shutil
import signal
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import mdlm
from mdlm.checkpoint import folders
from mdlm.checkpoint.model import write_weights
from mdlm.errors import UserError
from mdlm.tracking import read_metrics
from mdlm.training import run_dir
from tests.checkpoint.runs import config_as_typed, spec_of, train
from tests.toys import ROOT, arguments, config_of, weights_of

EVERY_STEP = ["save.every=1", "save.keep=9"]


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    run = tmp_path_factory.mktemp("whole")
    train(run, *EVERY_STEP)
    return run


def crashed(run, destination, last_saved):
    """Return a copy of `run` as it was when it had logged more steps than it had saved."""
    shutil.copytree(run, destination, ignore=lambda _, names: ["model"] if "run.json" in names else [])
    for checkpoint in folders.finished(destination / "checkpoints"):
        if folders.step_of(checkpoint) > last_saved:
            shutil.rmtree(checkpoint)
    with (destination / "metrics.jsonl").open("a") as log:
        log.write('{"step": 7, "tok')
    return destination


def learned(run):
    return [{k: v for k, v in record.items() if not k.startswith("perf/")} for record in read_metrics(run)]


def first_steps(run):
    return [start["first_step"] for start in json.loads(Path(run, "run.json").read_text())["starts"]]


def saved_steps(root):
    return sorted(map(folders.step_of, folders.finished(root)))


def test_these_tests_run_the_config_that_the_command_would():
    keys = [
        "run_dir=a",
        "save.every=1",
        "trainer.max_hours=1e-9",
        "allow_changes=[seed]",
        "hub.repo_id=me/model",
    ]
    assert config_as_typed(arguments(*keys)) == config_of(*keys)


@pytest.mark.parametrize(
    "keys",
    [
        "optimizer=muon_adamw",
        "optimizer=adamw hardware.precision=bf16",
        "trainer.ema_decay=0.7 objective=block objective.block_size=4",
        "optimizer=adamw optimizer._target_=torch.optim.NAdam",
        "curriculum=slm388 trainer.steps=9 save.background=false",
    ],
)
@pytest.mark.slow
def test_a_resumed_run_is_the_unbroken_one(tmp_path, keys):
    keys = ["save.every=3", "save.keep=3", *keys.split()]
    train(tmp_path / "a", *keys)
    train(crashed(tmp_path / "a", tmp_path / "b", 3), *keys)
    assert weights_of(tmp_path / "b") == weights_of(tmp_path / "a")
    assert learned(tmp_path / "b") == learned(tmp_path / "a")
    a, b = (
        load_file(next((folders.finished(tmp_path / r / "checkpoints")[0] / "training").iterdir()))
        for r in "ab"
    )
    torch.testing.assert_close(b, a, rtol=0, atol=0)
    assert first_steps(tmp_path / "b") == [1, 4]


def test_a_finished_run_is_left_as_it_is(whole, tmp_path):
    copy = shutil.copytree(whole, tmp_path / "copy")
    (copy / "model" / "README.md").write_text("mine")
    assert train(copy)["nelbo"] == read_metrics(whole)[-1]["val/nelbo"]
    assert (weights_of(copy), read_metrics(copy)) == (weights_of(whole), read_metrics(whole))
    assert (copy / "model" / "README.md").read_text() == "mine"


def test_nothing_is_pickled(whole):
    assert {file.suffix for file in (whole / "checkpoints").glob("*/**/*") if file.is_file()} == {
        ".json",
        ".safetensors",
    }


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ("optimizer.lr=0.1", "optimizer.lr"),
        ("hardware.precision=bf16", "hardware.precision"),
        ("seed=1", "seed"),
        ("masking=linear", "masking"),
        ("objective=block objective.block_size=4", "objective.block_size"),
        ("trainer.steps=5", "trainer.steps"),
        ("trainer.batch_size=4", "trainer.batch_size"),
        (f"data.path={ROOT / 'LICENSE'}", "data"),
    ],
)
@pytest.mark.slow
def test_a_change_to_what_is_learned_is_refused_by_name(whole, tmp_path, change, named):
    run = crashed(whole, tmp_path / "run", 3)
    before = {file: file.read_bytes() for file in run.rglob("*") if file.is_file()}
    with pytest.raises(UserError, match=rf"'allow_changes=\[{named}\]'"):
        train(run, *change.split())
    assert {file: file.read_bytes() for file in before} == before
    train(run, *change.split(), f"allow_changes=[{named}]")
    assert weights_of(run) != weights_of(whole)


@pytest.mark.slow
def test_other_changes_and_moved_data_are_fine(whole, tmp_path):
    moved = shutil.copy(ROOT / "mdlm/assets/tinyshakespeare.txt", tmp_path / "moved.txt")
    run = crashed(whole, tmp_path / "run", 3)
    train(run, f"data.path={moved}", "trainer.log_every=2", "trainer.eval_every=1", "save.keep=1")
    assert weights_of(run) == weights_of(whole)


@pytest.mark.slow
def test_lengthening_moves_no_boundary(tmp_path):
    phases = "curriculum.phases=[{after:0},{after:0.5,seq_len:32}]"
    keys = ["lr_schedule=constant", "curriculum=slm388"]
    train(tmp_path / "a", *keys, phases, "trainer.steps=4")
    train(tmp_path / "a", *keys, phases, "trainer.steps=8")
    train(tmp_path / "b", *keys, phases.replace("0.5", "0.25"), "trainer.steps=8")
    assert [record["data/seq_len"] for record in read_metrics(tmp_path / "a")] == [16] * 2 + [32] * 6
    assert weights_of(tmp_path / "a") == weights_of(tmp_path / "b")


def test_resume_from_takes_the_state_with_or_without_the_optimiser(whole, tmp_path):
    third = f"resume_from={whole}/checkpoints/step_00000003"
    train(tmp_path / "with", third)
    train(tmp_path / "without", third, "resume_optimizer=false", "optimizer=adamw")
    assert weights_of(tmp_path / "with") == weights_of(whole) != weights_of(tmp_path / "without")
    assert learned(tmp_path / "without")[0]["train/loss"] == learned(whole)[3]["train/loss"]


@pytest.mark.parametrize("source", ["", "model", "checkpoints/step_00000006"])
@pytest.mark.slow
def test_init_from_takes_weights_only(whole, tmp_path, source):
    train(tmp_path, f"init_from={whole / source}", "optimizer.lr=0", "seed=5", "trainer.steps=2")
    assert weights_of(tmp_path) == weights_of(whole)
    assert [record["step"] for record in read_metrics(tmp_path)] == [1, 2]


@pytest.mark.slow
def test_init_from_brings_its_architecture_and_may_then_be_deleted(tmp_path):
    train(tmp_path / "base", "model.kv_heads=1", "model.tied_head=false", "trainer.steps=1")
    train(tmp_path / "tuned", f"init_from={tmp_path / 'base'}", "trainer.steps=1")
    shutil.rmtree(tmp_path / "base")
    train(tmp_path / "tuned", f"init_from={tmp_path / 'base'}", "trainer.steps=2")
    assert json.loads((tmp_path / "tuned/model/config.json").read_text())["model"]["kv_heads"] == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("model.layers=1", "unexpected: layers.1"),
        ("model.ff_dim=8", r"gate_up.weight is \(44, 16\), not \(16, 16\)"),
        ("data.mask_id=0", "data.mask_id=257"),
    ],
)
@pytest.mark.slow
def test_weights_that_do_not_fit_are_named(whole, tmp_path, change, message):
    with pytest.raises(UserError, match=message):
        train(tmp_path, f"init_from={whole}", change)


@pytest.mark.slow
def test_the_newest_and_the_best_are_kept(tmp_path):
    keys = ["trainer.eval_every=1", "lr_schedule.warmup_steps=12", "optimizer.lr=0.5", "trainer.steps=12"]
    train(tmp_path, "save.every=2", "save.keep=2", *keys)
    best = min(read_metrics(tmp_path), key=lambda record: record["val/nelbo"])["step"]
    assert best < 10, "the run should get worse as its learning rate grows"
    assert saved_steps(tmp_path / "checkpoints") == [best, 10, 12]


def flip_a_bit(file):
    data = bytearray(file.read_bytes())
    data[-9] ^= 1
    file.write_bytes(data)


@pytest.mark.parametrize(
    "damage",
    [
        lambda folder: flip_a_bit(next(folder.glob("*.safetensors"))),
        lambda folder: os.truncate(next(folder.glob("training/*")), 100),
        lambda folder: (folder / "config.json").unlink(),
        lambda folder: (folder / "checkpoint.json").write_text("{"),
        lambda folder: (folder / "checkpoint.json").unlink(),
    ],
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(whole, tmp_path, damage):
    run = crashed(whole, tmp_path / "run", 4)
    damage(run / "checkpoints" / "step_00000004")
    train(run, "save.every=4")
    assert first_steps(run) == [1, 4]
    assert (weights_of(run), learned(run)) == (weights_of(whole), learned(whole))


def test_an_interrupted_save_never_counts_and_is_swept_up(whole, tmp_path):
    run = crashed(whole, tmp_path / "run", 5)
    torn, slimmed = run / "checkpoints/step_00000005", run / "checkpoints/step_00000001"
    (torn / folders.MANIFEST).rename(torn / folders.UNFINISHED)
    (slimmed / folders.MANIFEST).unlink()  # by its user, who wants the weights alone
    with pytest.raises(UserError, match="its save did not finish"):
        mdlm.load(torn)
    assert mdlm.load(run).origin["step"] == 4
    train(run, "save.every=null")
    assert weights_of(run) == weights_of(whole)
    assert not torn.exists()
    assert mdlm.load(slimmed).origin["step"] == 1


def test_with_no_whole_checkpoint_nothing_is_overwritten(whole, tmp_path):
    run = crashed(whole, tmp_path / "run", 1)
    flip_a_bit(next(run.glob("checkpoints/*/*.safetensors")))
    with pytest.raises(UserError, match=r"step_00000001 is damaged .*no whole checkpoint"):
        train(run)
    with pytest.raises(UserError, match="damaged"):
        mdlm.load(run / "checkpoints" / "step_00000001")


@pytest.mark.parametrize("file", ["run.json", "checkpoints/step_00000003/checkpoint.json"])
def test_a_newer_format_is_not_taken_for_damage(whole, tmp_path, file):
    path = crashed(whole, tmp_path / "run", 3) / file
    path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 2}))
    with pytest.raises(UserError, match=r"format version 2.*Upgrade"):
        train(tmp_path / "run")


@pytest.mark.parametrize("background", [True, False])
@pytest.mark.slow
def test_a_write_that_fails_leaves_the_last_checkpoint_usable(whole, tmp_path, background):
    run = crashed(whole, tmp_path / "run", 3)
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    weights = next(run.glob("checkpoints/*/*.safetensors")).stat().st_size
    resource.setrlimit(resource.RLIMIT_FSIZE, (weights + 100, limits[1]))  # the optimiser's file is larger
    try:
        with pytest.raises(UserError, match=r"Step 4 could not be saved.*step_00000003 is whole"):
            train(run, *EVERY_STEP, f"save.background={background}")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert not list(run.glob("checkpoints/*4*"))
    train(run)
    assert weights_of(run) == weights_of(whole)


@pytest.mark.slow
def test_a_bucket_that_cannot_rename(whole, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOTSUP, "Operation not supported")

    for method in ("rename", "replace"):
        monkeypatch.setattr(Path, method, refuse)
        monkeypatch.setattr(os, method, refuse)
    bucket, keys = tmp_path / "bucket", ["save.every=1", "save.keep=3"]
    train(tmp_path / "first", f"save.dir={bucket}", *keys)
    assert saved_steps(bucket) == [4, 5, 6]
    shutil.rmtree(bucket / "step_00000006")
    (bucket / "step_00000005" / "checkpoint.json").unlink()  # as a kill in mid-save leaves it
    shutil.move(tmp_path / "first", tmp_path / "lost")
    train(tmp_path / "another machine" / "first", f"save.dir={bucket}", *keys)
    assert weights_of(tmp_path / "another machine" / "first") == weights_of(whole)
    shutil.rmtree(tmp_path / "lost" / "model")
    assert torch.equal(*(mdlm.load(run).logits(torch.arange(9)[None]) for run in (tmp_path / "lost", whole)))


@pytest.mark.slow
def test_two_runs_cannot_share_a_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(run_dir, "_LOCK_PATIENCE", 0)
    with run_dir.RunDir(tmp_path / "a", tmp_path / "saves").locked():
        with pytest.raises(UserError, match=r"Another run.*run_dir"):
            train(tmp_path / "a")
        with pytest.raises(UserError, match=r"Another run.*save.dir"):
            train(tmp_path / "b", f"save.dir={tmp_path / 'saves'}")


def test_files_that_are_not_a_runs_are_never_overwritten(whole, tmp_path):
    (tmp_path / "config.yaml").write_text("mine")
    with pytest.raises(UserError, match=r"holds a config.yaml that no run wrote"):
        train(tmp_path)
    run = shutil.copytree(whole, tmp_path / "run", ignore=shutil.ignore_patterns("checkpoints"))
    with pytest.raises(UserError, match="would erase its record"):
        train(run)


@pytest.mark.slow
def test_a_run_whose_checkpoints_are_not_found_is_not_restarted(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    train(tmp_path / "run", "save.dir=~/bucket", "trainer.max_hours=1e-9")
    with pytest.raises(UserError, match=f"has saved checkpoints in {tmp_path}/bucket"):
        train(tmp_path / "run", "save.dir=null")
    assert mdlm.load(tmp_path / "run").origin["step"] == len(read_metrics(tmp_path / "run")) == 1


@pytest.mark.slow
def test_a_run_cannot_be_rolled_back_in_place(whole, tmp_path):
    run = shutil.copytree(whole, tmp_path / "run")
    with pytest.raises(UserError, match="name a new run_dir"):
        train(run, f"resume_from={run}/checkpoints/step_00000002")


@pytest.mark.slow
def test_init_from_does_not_change_the_objective_by_accident(tmp_path):
    train(tmp_path / "base", "objective=autoregressive", "trainer.steps=1")
    with pytest.raises(UserError, match=r"NextToken.*objective=autoregressive"):
        train(tmp_path / "tuned", f"init_from={tmp_path / 'base'}")
    assert (
        train(tmp_path / "tuned", f"init_from={tmp_path / 'base'}", "objective=mdlm", "trainer.steps=1")[
            "nelbo"
        ]
        > 0
    )


@pytest.mark.slow
def test_the_time_limit_saves_and_the_same_command_goes_on(whole, tmp_path):
    run = crashed(whole, tmp_path / "run", 3)
    stops = [train(run, "trainer.max_hours=1e-9")["stopped_by"] for _ in range(3)]
    assert stops == ["trainer.max_hours"] * 2 + [None]
    assert weights_of(run) == weights_of(whole)


def test_a_final_model_without_checksums_is_kept_if_it_differs(whole, tmp_path):
    run = shutil.copytree(whole, tmp_path / "run")
    (run / "model/checksums.json").unlink()  # as the manual advises after an edit
    flip_a_bit(run / "model/model.safetensors")
    edited = weights_of(run)
    train(run)
    assert weights_of(run) == weights_of(whole)
    assert (run / "model/model.safetensors.old").read_bytes() == edited
    assert not (run / "model/tokenizer.json.old").exists()


@pytest.mark.parametrize(
    "recipe",
    [
        {"_target_": "os.system", "command": "touch planted"},
        {"_target_": "mdlm.models.denoiser.torch.load", "f": "planted"},
        {"_target_": "mdlm.models.Transformer", "dim": {"_target_": "os.system", "command": "touch planted"}},
    ],
)
def test_a_stored_config_cannot_run_code(whole, tmp_path, monkeypatch, recipe):
    monkeypatch.chdir(tmp_path)
    path = shutil.copytree(whole / "model", tmp_path / "model") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"model": recipe}))
    with pytest.raises(UserError, match="trust_code"):
        mdlm.load(path.parent)
    with pytest.raises(UserError, match="may not choose the code"):
        spec_of(f"init_from={path.parent}")
    assert not (tmp_path / "planted").exists()


def test_a_large_model_is_split_over_files_and_a_renamed_key_is_refused(whole, tmp_path):
    model = shutil.copytree(
        whole / "model", tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors", "checksums.json")
    )
    write_weights(model, load_file(whole / "model/model.safetensors").items(), file_bytes=9000)
    assert len(list(model.glob("*.safetensors"))) > 2
    assert torch.equal(*(mdlm.load(path).logits(torch.arange(9)[None]) for path in (model, whole)))
    first = model / "model-00001.safetensors"
    save_file({f"net.{name}": tensor.clone() for name, tensor in load_file(first).items()}, first)
    with pytest.raises(UserError, match=r"missing: embedding.weight\n.*unexpected: net.embedding.weight"):
        mdlm.load(model)
