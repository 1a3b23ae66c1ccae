import json
import logging
import shutil
from pathlib import Path

import pytest
import yaml
from tokenizers import Tokenizer, models

import mdlm
from mdlm.config.command import compose
from mdlm.errors import UserError
from mdlm.tracking import read_metrics
from mdlm.training import scaling
from tests.toys import ROOT, full_size_spec, train_as_typed, weights_of

pytestmark = pytest.mark.slow

TEXT = (ROOT / "mdlm/assets/tinyshakespeare.txt").read_text()
QUICK = ["hardware=cpu", "trainer.prompts=[]", "trainer.eval_draws=1", "trainer.log_every=1"]
LEARNED = ("model", "optimizer", "lr_schedule", "masking", "time_sampling", "objective", "data", "trainer")


@pytest.fixture(autouse=True)
def book(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "book.txt").write_text(TEXT[:30_000])


def resolved(*overrides):
    return full_size_spec(*overrides, "dry_run=true").config


def stored(run_dir):
    with open(f"{run_dir}/config.yaml") as file:  # noqa: PTH123
        return yaml.safe_load(file)


@pytest.mark.parametrize(
    ("overrides", "recipe"),
    [
        ("", "demo"),
        ("hardware=gpu", "demo"),
        ("hardware=a100x4 hardware.device=cpu", "demo"),
        ("hardware=a100x4 optimizer=muon_adamw", "slm388"),
        ("hardware=h100 recipe=auto", "slm388"),
        ("hardware=h100 recipe=speedrun", "speedrun"),
    ],
)
def test_without_data_the_hardware_chooses_a_whole_run(overrides, recipe):
    named = [word for word in overrides.split() if not word.startswith("recipe=")]
    assert compose("train", overrides.split()) == compose("train", [*named, f"recipe={recipe}"])


def test_the_demo_learns_as_a_users_own_text_would():
    demo, own = resolved("recipe=demo"), resolved("data.path=book.txt")
    assert demo["objective"] == own["objective"]
    assert (demo["data"]["tokenizer"], demo["data"]["vocab_size"]) == ("bpe", 4096)
    assert demo["optimizer"]["spelling_lr_scale"] == own["optimizer"]["spelling_lr_scale"]


@pytest.mark.parametrize(
    ("overrides", "times", "spelling"),
    [
        ("", "Bell", 0.5),
        ("optimizer=adamw", "Bell", 0.5),
        ("masking=linear", "Stratified", 0.5),
        ("time_sampling=stratified", "Stratified", 0.5),
        ("objective=block", "Stratified", 0.5),
        ("data.tokenizer=bytes", "Stratified", 0),
    ],
)
def test_pretraining_on_raw_text_gets_the_faster_defaults(overrides, times, spelling):
    config = resolved("data.path=book.txt", *overrides.split())
    assert config["objective"]["time_sampling"]["_target_"] == f"mdlm.diffusion.{times}"
    assert config["optimizer"]["spelling_lr_scale"] == spelling
    assert config["optimizer"]["adamw_lr_scale"] == (8 if "adamw" in overrides else 2 if spelling else 1)


def test_the_speedrun_is_the_demo_on_far_fewer_tokens():
    demo, speedrun = (full_size_spec(f"recipe={name}", "dry_run=true") for name in ("demo", "speedrun"))
    assert speedrun.config["objective"] == demo.config["objective"]
    assert speedrun.corpus.tokenizer.same_ids(demo.corpus.tokenizer)
    assert 10 * speedrun.stream.tokens(speedrun.stream.steps) < demo.stream.tokens(demo.stream.steps)


def test_a_model_that_names_only_its_size_gets_the_rest_derived():
    model = resolved("data.path=book.txt", "model=sudoku")["model"]
    assert model == resolved("data.path=book.txt", "model.dim=64", "model.layers=3")["model"]
    assert model != resolved("data.path=book.txt")["model"]


def test_with_data_the_hardware_changes_nothing_that_is_learned():
    laptop, cluster = (resolved("data.path=book.txt", f"hardware={name}") for name in ("cpu", "a100x4"))
    assert all(laptop[group] == cluster[group] for group in LEARNED)
    assert laptop["masking"]["_target_"] == "mdlm.diffusion.Linear"
    assert laptop["data"]["tokenizer"] == "bpe"
    assert "auto" not in json.dumps([laptop[group] for group in LEARNED])


def test_a_larger_corpus_gets_a_larger_run():
    small = resolved("data.path=book.txt")
    large = resolved("data.path=hf://datasets/someone/huge")
    for key in ("model.dim", "model.rope_theta", "trainer.batch_size", "trainer.seq_len", "data.vocab_size"):
        group, name = key.split(".")
        assert large[group][name] > 4 * small[group][name], key


@pytest.mark.parametrize(
    "given",
    [
        "model.dim=200",
        "model.layers=2",
        "model.heads=5",
        "model.kv_heads=2",
        "trainer.seq_len=48",
        "trainer.batch_size=3",
        "trainer.steps=7",
        "optimizer.lr=0.1",
        "lr_schedule.warmup_steps=0",
        "data.vocab_size=300",
    ],
)
def test_what_the_user_sets_stands(given):
    key, value = given.split("=")
    group, name = key.split(".")
    assert resolved("data.path=book.txt", given)[group][name] == float(value)


def test_the_rest_adapts_to_a_named_model():
    default, base = resolved("data.path=book.txt"), resolved("data.path=book.txt", "model=base")
    assert base["trainer"]["seq_len"] == 1024
    assert base["model"]["rope_theta"] > 10 * default["model"]["rope_theta"]
    assert base["optimizer"]["lr"] < default["optimizer"]["lr"]


def test_a_run_in_tokens_ends_at_the_first_step_that_reaches_them():
    shape = ["data.path=book.txt", "trainer.batch_size=4", "trainer.seq_len=25"]
    assert resolved(*shape, "trainer.tokens=1e3")["trainer"]["steps"] == 10
    assert resolved(*shape, "trainer.tokens=1001")["trainer"]["steps"] == 11
    assert resolved("recipe=slm388", "trainer.tokens=1048576e3")["trainer"]["steps"] == 1000
    with pytest.raises(UserError, match=r"trainer\.steps or trainer\.tokens"):
        resolved(*shape, "trainer.tokens=1e3", "trainer.steps=4")


def test_fineweb_is_a_gpt2_on_ten_billion_tokens():
    spec = full_size_spec("recipe=fineweb", "dry_run=true")
    assert sum(weight.numel() for weight in spec.meta_model.parameters()) == pytest.approx(124e6, rel=0.01)
    assert spec.stream.tokens(spec.trainer.steps) == pytest.approx(1e10, rel=1e-4)


@pytest.mark.parametrize("recipe", ["sft", "adapt", "sft_36b"])
def test_a_fine_tune_of_nothing_is_refused(recipe):
    with pytest.raises(UserError, match="Add init_from="):
        train_as_typed(f"recipe={recipe}", "data.path=book.txt", "run_dir=run")


def test_derived_values_are_printed_stored_and_kept(caplog, monkeypatch, tmp_path):
    command = ["data.path=book.txt", "model.dim=16", "trainer.steps=4", *QUICK]
    with caplog.at_level(logging.INFO):
        train_as_typed(*command, "run_dir=unbroken")
    config = stored("unbroken")
    assert f"optimizer.lr={config['optimizer']['lr']}" in caplog.text
    assert f"batch size {config['trainer']['batch_size']}, sequence length 128" in caplog.text

    for name in ("repeated", "bare"):
        train_as_typed(*command, f"run_dir={name}", "trainer.max_hours=1e-9")
    # As after an upgrade that changes the rules, on a machine without the cached tokenizer.
    monkeypatch.setattr(scaling, "MUON", lambda *_: 0.5)
    monkeypatch.setattr(scaling, "seq_len_for", lambda _: 64)
    monkeypatch.setenv("MDLM_CACHE", str(tmp_path / "another cache"))
    train_as_typed(*command, "run_dir=elsewhere", "resume_from=bare")
    train_as_typed(*command, "run_dir=repeated")
    train_as_typed("run_dir=bare")
    assert weights_of("repeated") == weights_of("bare") == weights_of("elsewhere") == weights_of("unbroken")

    train_as_typed("run_dir=bare", "trainer.steps=6")
    assert read_metrics(tmp_path / "bare")[-1]["step"] == 6
    assert stored("bare")["optimizer"] == config["optimizer"]
    with pytest.raises(UserError, match=r"masking\._target_"):
        train_as_typed("run_dir=bare", "trainer.steps=8", "masking=cosine")


def test_init_from_brings_its_tokenizer_and_a_lower_learning_rate():
    command = ["data.path=book.txt", "model.dim=16", "trainer.steps=2", "trainer.seq_len=32", *QUICK]
    train_as_typed(*command, "run_dir=base")
    tuned = resolved(*command, "init_from=base")
    assert tuned["optimizer"]["lr"] < stored("base")["optimizer"]["lr"]
    assert tuned["model"] == stored("base")["model"]
    assert resolved("data.path=book.txt", "init_from=base")["trainer"]["seq_len"] == 32
    assert mdlm.load("base").tokenizer.name == "bpe"


def test_a_checkpoint_cannot_choose_the_code_that_runs(tmp_path):
    train_as_typed("model.dim=16", "trainer.steps=1", "trainer.eval_tokens=128", *QUICK, "run_dir=theirs")
    (manifest,) = tmp_path.glob("theirs/checkpoints/*/checkpoint.json")
    shutil.copytree(manifest.parent, "downloaded")
    content = json.loads(manifest.read_text())
    content["settings"]["lr_schedule._target_"] = "os.getcwd"
    (tmp_path / "downloaded/checkpoint.json").write_text(json.dumps(content))
    assert resolved("resume_from=downloaded")["lr_schedule"]["_target_"] == "mdlm.optim.Linear"


def test_a_dry_run_refuses_a_tokenizer_that_the_run_would_refuse():
    words = {f"w{number}": number for number in range(50_257)}
    Tokenizer(models.WordLevel(words, "w0")).save("tokenizer.json")
    with pytest.raises(UserError, match="49152 is less than the 50,257 ids"):
        resolved("recipe=slm388", "data.path=hf://datasets/me/corpus", "data.tokenizer=tokenizer.json")


def test_a_run_inside_its_data_folder_continues():
    command = ["recipe=shakespeare", "data.path=.", "run_dir=runs/a", "model.dim=16", *QUICK]
    for steps in 1, 2:
        train_as_typed(*command, "trainer.seq_len=16", "trainer.eval_tokens=64", f"trainer.steps={steps}")
    assert [record["step"] for record in read_metrics(Path("runs/a"))] == [1, 2]


@pytest.mark.parametrize(
    ("keys", "limit"),
    [("trainer.tokens=1e9", 8), ("trainer.tokens=1e9 data.max_gb=50", 50), ("trainer.epochs=1", None)],
)
def test_a_short_run_limits_what_it_fetches(keys, limit):
    assert resolved("data.path=hf://datasets/me/corpus", *keys.split())["data"]["max_gb"] == limit
