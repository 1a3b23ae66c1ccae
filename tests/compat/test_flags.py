"""torchdiff-train's flags, checked against the figures that TorchDiff itself gives for them."""

import re
import subprocess
import sys

import pytest
import torch
import yaml

import mdlm
from mdlm.compat import corpus, merge
from mdlm.compat.train import make_parser, translate
from mdlm.config.command import CONF
from mdlm.config.instantiate import instantiate
from mdlm.errors import UserError
from mdlm.interop import torchdiff_files
from mdlm.models import Role
from mdlm.optim import WholeMatrices, parameter_groups
from mdlm.tracking import read_metrics
from mdlm.training.benchmark import benchmark
from tests.compat.running import config_of, run, write_shards
from tests.toys import ROOT, environment, full_size_spec

DOMAINS = ["fineweb-edu", "dclm", "finemath", "cosmopedia", "python-edu"]
SMALL = "--d 8 --num_heads 1 --head_dim 4 --mlp_hidden_dim 8 --layers_per_block 1 --seq_len 12 --batch_size 2"
TINY = f"{SMALL} --canvas_size 4 --log_interval 1 data.vocab_size=64 data.mask_id=63"


@pytest.fixture(autouse=True)
def a_bare_machine(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(corpus, "USUAL_FOLDERS", ["./data"])
    monkeypatch.setattr(torchdiff_files, "SMOLLM2", "./no/tokenizer")
    for name in ("DATA_DIR", "TORCHDIFF_DATA_DIR", "HF_REPO_ID"):
        monkeypatch.delenv(name, raising=False)
    names = [f"{name}/part_0.bin" for name in (*DOMAINS, "smoltalk")]
    write_shards(tmp_path / "sftdata", *names, "dclm_val_0.bin", "dclm/medieval.bin", tokens=20_000)


def spec_of(flags=""):
    return full_size_spec(*translate(f"--data_dir sftdata --local_ssd_dir ssd {flags}".split()).overrides)


def test_every_flag_is_known_and_documented():
    flags = {flag for action in make_parser()._actions for flag in action.option_strings} - {"-h", "--help"}
    assert len(flags) == 51
    assert flags <= set(re.findall(r"--\w+", (ROOT / "mdlm/compat/README.md").read_text()))


def test_the_defaults(caplog):
    with caplog.at_level("INFO"):
        spec = spec_of()
    assert re.findall(r"shards(?: found)?: (\d)", caplog.text) == ["8", "6", "1", "1"]
    stream, model = spec.stream, spec.meta_model
    sizes = {"dim": 512, "heads": 8, "head_dim": 64, "ff_dim": 1408, "bands": 3, "layers": 6}
    assert sizes.items() <= spec.config["model"].items()
    assert (stream.steps, spec.run.seed, spec.objective.factorization.block_size) == (85_000, 42, 20)
    assert (model.vocabulary.size, model.vocabulary.mask_id, spec.trainer.grad_clip) == (49_152, 49_151, 1)
    assert (stream.shape(75_000), stream.shape(75_001)) == ((512, 2048), (256, 4096))
    for step, rows in {1: [238, 179, 49, 31, 15, 0], 65_000: [219, 165, 45, 28, 14, 41]}.items():
        assert [512 * stream.weights(step)[name] for name in (*DOMAINS, "sft")] == pytest.approx(rows, abs=1)
    shares = {1: 0.001, 2: 0.001, 501: 0.5, 1001: 1, 76_501: 1, 80_751: 0.56, 85_000: 0.12}
    assert {step: spec.lr_schedule(step, 85_000) for step in shares} == pytest.approx(shares, abs=1e-6)
    assert spec.lr_schedule(76_502, 85_000) < 1


@pytest.mark.parametrize(
    ("flags", "hidden", "rest"), [("", 1, 0.5), ("--optimizer adamw", 1, 1), ("--train_block 0", 1, 1)]
)
@pytest.mark.slow
def test_the_learning_rate_and_decay_of_each_kind_of_parameter(flags, hidden, rest):
    spec = spec_of(f"--lr 1 --weight_decay 0.25 {flags}")
    groups = spec.make_optimizer(parameter_groups(spec.meta_model, WholeMatrices())).param_groups
    assert {group["role"]: (group["lr"], group["weight_decay"]) for group in groups} == {
        Role.HIDDEN: (hidden, 0.25),
        Role.CONDITIONING: (rest, 0.25),
        Role.EMBEDDING: (rest, 0),
        Role.VECTOR: (rest, 0),
    }


@pytest.mark.parametrize(
    ("flags", "step", "share"),
    [
        ("--warmup_steps 20 --lr_scheduler cosine", 61, 0.6),
        ("--warmup_steps 0 --decay_steps 40 --decay_type linear", 71, 0.8),
        ("--warmup_steps 0 --decay_steps -1 --decay_ratio 0.4 --decay_type 1-sqrt", 71, 0.6),
        ("--warmup_steps 150 --decay_steps 50", 16, 0.2),  # shrinks to 75 and 25
    ],
)
def test_other_schedules(flags, step, share):
    keys = translate(f"--data_dir sftdata --lr 1 --min_lr 0.2 {flags}".split()).keys
    node = yaml.safe_load((CONF / "lr_schedule" / f"{keys['lr_schedule']}.yaml").read_text())
    node |= {key.split(".")[1]: value for key, value in keys.items() if key.startswith("lr_schedule.")}
    assert instantiate(node, "lr_schedule")(step, 100) == pytest.approx(share)


@pytest.mark.parametrize("switch", [100, 45_000])
@pytest.mark.slow
def test_only_the_switch_to_long_sequences_moves(switch):
    stream = spec_of(f"--context_ext_step {switch} --total_steps 80000 --seq_len 512 --batch 2000").stream
    assert (stream.shape(switch), stream.shape(switch + 1)) == ((2000, 512), (1000, 4096))
    shares = [stream.weights(step)["sft"] for step in (25_000, 35_000, 55_000, 66_000)]
    assert shares == pytest.approx([0, 0.02, 0.06, 0.08], abs=0.0011)


@pytest.mark.slow
def test_flags_for_speed_and_sizes():
    flags = "--grad_accum_steps 3 --micro_batch_size 9 --gradient_checkpointing --no_compile --attn_impl auto"
    config = config_of(f"--data_dir sftdata {flags} --frozen_emb --head_dim=32 hardware.processes=1")
    keys = ("micro_batch_size", "activation_checkpoint", "compile", "attention")
    assert [config["hardware"][key] for key in keys] == [171, "full", False, "auto"]
    assert config_of("--data_dir sftdata --attn_impl flash4")["hardware"]["sdpa"] == "flash4"
    keys = ("dim", "heads", "head_dim", "ff_dim", "embedding_from", "train_embedding")
    assert [config["model"][key] for key in keys] == [576, 9, 32, 1536, "HuggingFaceTB/SmolLM2-135M", False]


def test_a_flag_that_cannot_apply_says_why(caplog):
    flags = [
        "--max_insert=2",
        "--reset_data_stream",
        "--clean_future_checkpoints",
        "--compile_mode=max-autotune",
    ]
    translate(["--data_dir=sftdata", *flags, "--synthetic_bench"])
    assert len(re.findall(r"--\w+ has no effect: \w", caplog.text)) == 5


@pytest.mark.slow
def test_the_search_for_the_data(tmp_path, monkeypatch):
    def found(flags=""):
        command = translate(f"--local_ssd_dir ssd {flags}".split())
        return str(command.keys["data.path"]).removesuffix("/**/*.bin"), command

    for flags in ("", "--data_dir ssd --clone_to_ssd", "--data_dir sftdata --download_to_ssd"):
        path, command = found(flags)
        assert (path, command.environment) == (
            "hf://datasets/vovaRL/slm388-corpus/*.bin",
            {"HF_HUB_CACHE": "ssd/.hub"},
        )
    address = "--data_dir https://huggingface.co/datasets/me/mine/tree/main --download_pattern *_val_*.bin"
    assert found(address)[0] == "hf://datasets/me/mine@main/*_val_*.bin"
    assert found("--data_dir hf://datasets/me/mine@v1/")[0] == "hf://datasets/me/mine@v1/*.bin"
    spec_of("--clone_to_ssd")
    assert len(list(tmp_path.glob("ssd/.staged/**/*.bin"))) == 8
    for name, variable in (("data", None), ("b", "TORCHDIFF_DATA_DIR"), ("a", "DATA_DIR"), ("ssd", None)):
        write_shards(tmp_path / name, "deep/x.bin")
        if variable:
            monkeypatch.setenv(variable, name)
        assert found()[0] == name
    assert found("--data_dir sftdata")[0] == "sftdata"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--data_dir sftdta", "does not exist"),
        ("--data_dir empty", "holds no"),
        ("--data_dir s3://u:p@x", "not a Hub"),
        ("--data_dir hf://datasets/me/mine/dclm", "--download_pattern"),
        ("--batchsize 8", "Did you mean --batch_size"),
        ("--total_steps 1e4", "invalid int value"),
        ("--no_compile True", "takes no value"),
        ("--train_block 3", "from 0 to 2"),
        ("--repo_id DiffLM", "--repo_id .*OWNER/NAME"),
        ("--checkpoint optim_step_6.pt", "Name the weights"),
        ("--checkpoint checkpoints/model_step_6.safetensors", "does not exist"),
        ("optimizer=adamw", "Use --optimizer"),
        ("run_dir=other", "Use --checkpoint_dir"),
    ],
)
def test_a_mistake_is_named_by_its_flag(tmp_path, flags, message):
    (tmp_path / "empty").mkdir()
    with pytest.raises(UserError, match=message):
        translate(f"--data_dir sftdata {flags}".split())


@pytest.mark.parametrize(("name", "source"), [("x_val_0.bin", "general"), ("smoltalk_0.bin", "sft")])
@pytest.mark.slow
def test_a_corpus_without_pretraining_shards_is_still_trained_on(tmp_path, name, source):
    write_shards(tmp_path / "only", name)
    assert spec_of(f"--data_dir only {TINY} --total_steps 9").stream.weights(1) == {source: 1}


@pytest.mark.slow
def test_training_on_by_torchdiffs_file_names(tmp_path):
    flags = f"--data_dir sftdata {TINY} --checkpoint_interval 1"
    run(f"{flags} --total_steps 3")
    run(f"{flags} --total_steps 4 --lr 1e-3 --checkpoint checkpoints/model_step_3.safetensors")
    assert len(list(tmp_path.glob("checkpoints/checkpoints/step_*"))) == 4
    earlier = f"{flags} --total_steps 7 --checkpoint checkpoints/model_step_1.safetensors"
    with pytest.raises(UserError, match="gone on past step 1"):
        run(earlier)
    run(f"{earlier} --checkpoint_dir later --start_step 7")
    assert (
        config_of(f"{earlier} --checkpoint_dir again")["resume_from"]
        == "checkpoints/checkpoints/step_00000001"
    )
    steps = [[each["step"] for each in read_metrics(tmp_path / name)] for name in ("checkpoints", "later")]
    assert steps == [[1, 2, 3, 4], [7]]


@pytest.mark.slow
def test_bands_that_are_trained_apart_merge_and_train_on(tmp_path):
    flags, ids = f"--data_dir sftdata {TINY} --diff_blocks_num 2 --total_steps 2", torch.arange(8)[None]
    for band in range(2):
        run(f"{flags} --train_block {band}")
    merge.merge(["--checkpoints", *(f"checkpoints/model_block_{band}_step_2.safetensors" for band in (1, 0))])
    for band, t in enumerate((0.9, 0.1)):
        expected = mdlm.load(f"checkpoints/block_{band}").logits(ids, t)
        torch.testing.assert_close(mdlm.load("merged_model.safetensors").logits(ids, t), expected)
    run(f"{flags} --checkpoint merged_model.safetensors")
    assert [each["step"] for each in read_metrics(tmp_path / "checkpoints")] == [1, 2]


@pytest.mark.slow
def test_the_benchmark_needs_no_corpus():
    config = config_of(f"--mode bench --synthetic_bench --no_compile --bench_steps 2 --bench_warmup 1 {TINY}")
    job = {key: config.pop(key) for key in ("warmup", "timed", "output")}
    assert (job["warmup"], job["timed"]) == (3, 2)
    assert benchmark(config, [], job["warmup"], job["timed"], real_data=False)["tokens_per_s"] > 0


@pytest.mark.slow
def test_the_script_prints_its_command_and_runs_it_without_waiting_for_torch():
    line = [
        sys.executable,
        ROOT / "train_standalone.py",
        "--mode=bench",
        "--synth",
        "--d",
        "8",
        "trainer.stpes=1",
    ]
    variables = environment(PYTHONPATH="", PYTHONPROFILEIMPORTTIME="1")
    done = subprocess.run(line, env=variables, capture_output=True, text=True, timeout=600)
    assert done.returncode == 1
    assert "This runs: mdlm bench recipe=slm388 model=torchdiff model.dim=8" in done.stderr
    assert "error: Unknown key trainer.stpes" in done.stderr
    assert not re.search(r"\| +torch$", done.stderr, re.MULTILINE)


def test_the_script_lists_the_packages_dependencies_and_not_its_name():
    def listed(file):
        return re.findall(
            '"(.*)"', re.search(r"dependencies = \[\n(.*?)\]\n", file.read_text(), re.DOTALL)[1]
        )

    assert [] != listed(ROOT / "train_standalone.py") == listed(ROOT / "pyproject.toml")
