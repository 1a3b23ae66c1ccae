"""Whole runs of GRPO, DPO and distillation: resuming, several ranks, LoRA, dry runs and failures."""

import itertools
import json
import math
import shutil
import signal

import pytest

import mdlm
from mdlm import dashboard, evaluate
from mdlm.checkpoint import folders
from mdlm.config.command import compose
from mdlm.config.stored import read_config
from mdlm.errors import UserError
from mdlm.reports import compare, find_runs
from mdlm.tracking import read_metrics
from tests.checkpoint.runs import config_as_typed, train, train_as_typed
from tests.interop.pretrained import saved, saved_encoder
from tests.parallel import forks, ranks
from tests.toys import weights_of

pytestmark = pytest.mark.slow

TASKS = {
    "grpo": "data.path={folder}/prompts.jsonl task.reward=tests.post_training.rewards.fragile task.length=4 "
    "task.group_size=3 task.beta=0.1 task.estimator.max_views=2",
    "dpo": "data.path={folder}/pairs.jsonl task.draws=1",
    "distill": "data.path={folder}/prompts.jsonl task.length=5 task.block_size=3",
}
EVERY_RUN = """trainer.steps=4 trainer.epochs=null trainer.batch_size=9 trainer.log_every=1
    trainer.eval_every=2 save.every=2 hardware=cpu
    hardware.precision=fp32 hardware.micro_batch_size=4 optimizer.lr=3e-3 optimizer.eps=1e-4"""
SECTIONS = {"grpo": "Reinforcement learning", "dpo": "Preferences", "distill": "Distillation"}
CASES = list(itertools.product(TASKS, ["none", "lora"]))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("post_training")
    train(folder / "base", "trainer.steps=20", "trainer.seq_len=32", "trainer.log_every=20")
    prompts = [{"prompt": f"{'so ' * (n % 3)}{n}:", "letter": "e"} for n in range(30)]
    pairs = [
        {"prompt": each["prompt"], "chosen": " yes", "rejected": " no" * (1 + n % 3)}
        for n, each in enumerate(prompts)
    ]
    for name, records in ("prompts", prompts), ("pairs", pairs):
        (folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, records)))
    return folder


def keys(folder, task, *more):
    words = f"recipe={task} init_from={folder}/base {EVERY_RUN} {TASKS[task].format(folder=folder)}".split()
    return list({word.partition("=")[0]: word for word in [*words, *more]}.values())


@pytest.fixture(scope="module")
def runs(folder):
    """Each case on one process, and on two: shards without an adapter, and replicas with one."""
    jobs = []
    for task, adapter in CASES:
        train_as_typed(*keys(folder, task, f"adapter={adapter}", f"run_dir={folder}/{task} {adapter}"))
        mesh = f"hardware.mesh.replicate={2 if (adapter, task) == ('lora', 'grpo') else 1}"
        more = [f"adapter={adapter}", f"run_dir={folder}/{task} {adapter} two", "hardware.processes=2", mesh]
        jobs.append({"config": config_as_typed(keys(folder, task, *more))})
    forks.on_ranks(ranks.work, jobs, 2)
    return folder


def curves(run):
    return {
        (record["step"], name): value
        for record in read_metrics(run)
        for name, value in record.items()
        if name.startswith(("train/", "val/"))
    }


@pytest.mark.parametrize(("task", "adapter"), CASES)
def test_two_ranks_give_the_curve_of_one_and_a_resume_is_exact(runs, task, adapter, tmp_path):
    run = runs / f"{task} {adapter}"
    one = curves(run)
    assert curves(runs / f"{task} {adapter} two") == pytest.approx(one, rel=2e-3, abs=1e-5)
    assert one[4, "train/grad_norm"] > 0

    copy = shutil.copytree(run, tmp_path / "copy")
    shutil.rmtree(copy / "model")
    shutil.rmtree(folders.named(copy / "checkpoints", 4))
    mdlm.fit(f"run_dir={copy}")
    assert weights_of(copy) == weights_of(run)
    assert curves(copy) == one


@pytest.mark.parametrize("adapter", ["none", "lora"])
def test_the_reference_is_the_start_and_stays_there(runs, adapter):
    dpo, grpo = curves(runs / f"dpo {adapter}"), curves(runs / f"grpo {adapter}")
    assert dpo[1, "train/loss"] == pytest.approx(math.log(2))
    assert dpo[4, "val/preference_loss"] < dpo[2, "val/preference_loss"] < math.log(2)
    assert dpo[4, "val/preference_accuracy"] == 1
    assert read_config(runs / f"dpo {adapter}")["task"]["chat"] is False
    assert grpo[1, "train/kl"] == 0 != grpo[4, "train/kl"]
    assert {name for _, name in grpo} >= {"train/reward", "train/length", "train/entropy", "val/reward"}
    assert (
        "completion: "
        in (runs / f"grpo {adapter}" / "diagnostics" / "step_00000004_completions.txt").read_text()
    )


@pytest.mark.parametrize("task", TASKS)
def test_the_dashboard_names_what_a_task_logs(runs, task):
    assert set(dashboard._PLOTS[SECTIONS[task]]) <= {name for _, name in curves(runs / f"{task} none")}


def test_a_sweep_and_its_report_prefer_the_higher_reward(folder, tmp_path):
    words = keys(folder, "grpo", "optimizer.lr=0,3e-2", f"run_dir={tmp_path}/sweep", "trainer.steps=8")
    command = forks.Command(["python", "-m", "mdlm.train", "-m", *words], tmp_path)
    output = command.read(until="Compare them with")
    command.process.join()
    runs = find_runs(tmp_path / "sweep")
    low, high = sorted(run.final("val/reward") for run in runs)
    assert low < high
    assert f"Best val/reward: {high:.4f}" in output
    comparison = compare(runs)
    assert (comparison.metric, comparison.maximize) == ("val/reward", True)


def test_a_killed_run_ends_with_the_same_weights(runs, tmp_path):
    words = keys(runs, "grpo", f"run_dir={tmp_path}/run", "save.background=false")
    command = forks.Command(["python", "-m", "mdlm.train", *words], tmp_path)
    command.read(until="step 3/4")
    command.signal(signal.SIGKILL)
    command.process.join()
    train_as_typed(*words)
    assert weights_of(tmp_path / "run") == weights_of(runs / "grpo none")


@pytest.mark.parametrize(
    ("hazard", "cause"),
    [("raise", r"KeyError: 'the planted bug' at .*rewards.py, line"), ("nan", "returned nan")],
)
def test_a_failing_reward_names_its_sample_and_loses_no_step(runs, tmp_path, monkeypatch, hazard, cause):
    words = keys(runs, "grpo", f"run_dir={tmp_path}/run", "save.every=null", "trainer.eval_every=3")
    monkeypatch.setenv("FRAGILE", f"{hazard} so so 29:")  # a held-out prompt, so it fails after step 3
    with pytest.raises(
        UserError, match=f"(?s){cause}.*prompts.jsonl, line 30.*prompt: 'so so 29:'.*completion: "
    ):
        train_as_typed(*words)
    assert [each.name for each in folders.finished(tmp_path / "run" / "checkpoints")] == ["step_00000003"]
    monkeypatch.delenv("FRAGILE")
    train_as_typed(*words)
    assert weights_of(tmp_path / "run") == weights_of(runs / "grpo none")


@pytest.mark.parametrize("estimator", ["trajectory", "spg"])
def test_grpo_raises_a_reward_that_evaluate_then_measures(folder, tmp_path, estimator):
    reward = "tests.post_training.rewards.letters"
    words = f"recipe=grpo init_from={folder}/base data.path={folder}/prompts.jsonl task.reward={reward} task.length=4"
    more = f"trainer.steps=20 trainer.batch_size=32 task/estimator={estimator} run_dir={tmp_path}/run"
    run = mdlm.fit(*words.split(), *more.split())
    assert isinstance(read_config(run.dir)["optimizer"]["lr"], float)

    def measured(checkpoint, *more):
        words = [
            f"checkpoint={checkpoint}",
            f"data.path={folder}/prompts.jsonl",
            f"reward={reward}",
            *more,
        ]
        return evaluate.main(compose("evaluate", words), words)

    before, after = (
        measured(folder / "base", "length=4"),
        measured(run.dir, "sampler.pace.steps=2", f"output={tmp_path}/a.json"),
    )
    assert after["reward"] > before["reward"] + 3 * before["reward_stderr"]
    assert (before["tokens_per_pass"], after["tokens_per_pass"], after["prompts"]) == (1, 2, 30)
    assert measured(run.dir, "chat=true")["completions"] != measured(run.dir)["completions"]
    assert json.loads((tmp_path / "a.json").read_text())["reward"] == after["reward"]


@pytest.mark.parametrize("task", TASKS)
def test_a_dry_run_counts_the_memory_of_four_gpus(folder, task, caplog):
    caplog.set_level("INFO", "mdlm")
    train_as_typed(*keys(folder, task, "hardware=a100x4", "hardware.precision=bf16", "dry_run=true"))
    assert "GiB of tensors at the peak" in caplog.text


def test_they_run_on_an_encoder_on_blocks_and_on_plain_text(folder, tmp_path):
    saved_encoder(tmp_path / "encoder")
    train(
        tmp_path / "blocks",
        "objective=block",
        "objective.block_size=3",
        "trainer.steps=1",
        "trainer.seq_len=32",
    )
    for number, (task, *more) in enumerate(
        [
            ("grpo", f"init_from={tmp_path}/encoder", "adapter=lora", "hardware.precision=bf16"),
            ("dpo", f"init_from={tmp_path}/blocks", "optimizer=muon_adamw", "trainer.ema_decay=0.5"),
            (
                "distill",
                f"init_from={tmp_path}/blocks",
                "data.path=bundled:tinyshakespeare",
                "trainer.eval_tokens=64",
            ),
        ]
    ):
        train_as_typed(*keys(folder, task, *more, "trainer.steps=2", f"run_dir={tmp_path}/{number}"))
        assert read_metrics(tmp_path / str(number))[-1]["train/grad_norm"] > 0


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("hardware.processes=2 hardware.mesh.tensor=2", "GRPO cannot run with hardware.mesh.tensor"),
        ("hardware.processes=2 hardware.mesh.pipeline=2", "hardware.mesh.pipeline"),
        ("curriculum=slm388", "a curriculum"),
        ("trainer.batch_size=8", "multiple of task.group_size=3"),
        ("task.reward=nowhere.score", "task.reward=nowhere.score cannot be imported"),
        ("task.reward=mdlm.rewards.gsm8k", "missing .* 'answer'"),
        ("trainer.seq_len=12", "prompts.jsonl, line .* take 13 tokens"),
        ("sampler.temperature=0", "hardly differ"),
        ("data.path=bundled:tinyshakespeare", "holds no records"),
        ("init_from=null", "none is named"),
    ],
)
def test_what_cannot_work_is_refused_by_name(folder, tmp_path, more, message):
    with pytest.raises(UserError, match=message):
        train_as_typed(*keys(folder, "grpo", *more.split(), f"run_dir={tmp_path}/run"))


def test_a_run_that_makes_its_first_completions_very_unlikely_is_still_saved(folder, tmp_path, monkeypatch):
    monkeypatch.setattr("mdlm.training.health._MAX_LOSS_RATIO", 0)
    train_as_typed(*keys(folder, "grpo", "trainer.steps=1", f"run_dir={tmp_path}/run"))
    assert weights_of(tmp_path / "run")


def test_an_autoregressive_import_must_be_adapted_first(folder, tmp_path):
    saved(tmp_path / "llama")
    with pytest.raises(UserError, match="cannot denoise yet"):
        train_as_typed(*keys(folder, "grpo", f"init_from={tmp_path}/llama", f"run_dir={tmp_path}/run"))


def test_a_checkpoint_never_chooses_the_reward_function(runs, tmp_path):
    checkpoint = folders.named(runs / "grpo none" / "checkpoints", 2)
    words = [
        word for word in keys(runs, "grpo", "task.reward=mdlm.rewards.sudoku") if "init_from" not in word
    ]
    with pytest.raises(UserError, match=r"task.reward: .*fragile -> mdlm.rewards.sudoku"):
        train_as_typed(*words, f"resume_from={checkpoint}", f"run_dir={tmp_path}/run")
