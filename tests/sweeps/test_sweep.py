"""Real sweeps, through the command."""

import functools
import json
import logging
import multiprocessing
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import replace

import pytest
import yaml

import mdlm.train
from mdlm import __version__
from mdlm.config import command, multirun
from mdlm.errors import UserError
from mdlm.parallel import launch, worker
from mdlm.reports import compare, find_runs
from mdlm.sweeps import process, settings
from mdlm.sweeps.arm import Arm, Ending, arm_folder, with_stored_identity
from mdlm.sweeps.trial import acquire
from mdlm.tracking import read_metrics
from tests.sweeps.commands import exit_status
from tests.toys import ROOT, arguments, config_of, environment, train, weights_of

HAZARD = "time_sampling._target_=tests.sweeps.hazards.Once"


@pytest.fixture
def sweep(tmp_path, monkeypatch, capfd):
    """Gives the exit status and the output."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    for name in ("handlers", "propagate", "level"):
        monkeypatch.setattr(logging.getLogger("mdlm"), name, getattr(logging.getLogger("mdlm"), name))

    def run(*overrides):
        return exit_status(mdlm.train.main, arguments(*overrides)), "".join(capfd.readouterr())

    return run


@pytest.fixture
def forked_workers():
    """Has joblib fork its workers, which then need not import torch."""
    pytest.importorskip("hydra_plugins.hydra_joblib_launcher")
    from joblib.externals import loky

    loky.backend.context.set_start_method("fork", force=True)
    yield
    loky.get_reusable_executor(reuse=True).shutdown()
    loky.backend.context.set_start_method(None, force=True)


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    run = tmp_path_factory.mktemp("alone")
    train(run)
    return run


def arms_in(folder):
    found = {path.parent: Arm.read(path.parent) for path in folder.rglob("arm.json")}
    return {arm.name.rpartition("=")[2]: (path, arm.ending) for path, arm in found.items()}


def first_steps(run):
    return [start["first_step"] for start in json.loads((run / "run.json").read_text())["starts"]]


@pytest.mark.slow
def test_without_learning_all_optimisers_and_schedules_have_one_nelbo(sweep, alone, forked_workers, tmp_path):
    """The arms come from a user's grid, and run side by side."""
    (tmp_path / "conf/grid").mkdir(parents=True)
    (tmp_path / "conf/grid/mine.yaml").write_text(
        "# @package _global_\nhydra: {sweeper: {params: {optimizer: 'muon_adamw,adamw', masking: 'geometric'}}}"
    )
    joblib = ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2"]
    still = [f"init_from={alone}", "optimizer.lr=0", "trainer.steps=2", "masking=cosine,clipped"]
    code, output = sweep("--config-dir=conf", "grid=mine", *joblib, *still)
    runs = [path.parent for path in tmp_path.glob("multirun/mine/*/log.txt")]
    assert (code, len(runs)) == (0, 4), output
    lasts = [read_metrics(run)[-1] for run in runs]
    assert {last["val/nelbo"] for last in lasts} == {read_metrics(alone)[-1]["val/nelbo"]}
    # The schedules differ, and the optimisers see the same batch.
    assert len({last["train/loss"] for last in lasts}) == 2
    assert "step 2/2" in (runs[0] / "log.txt").read_text()
    assert "step 2/2" not in output


@pytest.mark.slow
def test_failures_stay_with_their_arms_and_a_second_run_does_only_what_is_left(sweep, alone, tmp_path):
    keys = ["-m", HAZARD, "run_dir=a [sweep]", "save.every=1", "save.background=false"]
    code, output = sweep(*keys, "+time_sampling.what=bug,killed,none,SIGTERM,never_reached")
    arms = arms_in(tmp_path)
    assert {name: ending.status for name, (_, ending) in arms.items()} == {
        "bug": "crashed",
        "killed": "crashed",
        "none": "finished",
        "SIGTERM": "stopped",
    }
    assert code == 1
    assert output.count("Traceback") == 1
    assert "Arms: 2 crashed, 1 finished, 1 stopped" in output
    assert "the planted bug" in arms["bug"][1].reason
    assert "memory" in arms["killed"][1].reason

    code, output = sweep(*keys, "+time_sampling.what=SIGTERM,none,killed", "seed=0", "trainer.eval_every=3")
    assert code == 0, output
    assert "ended earlier with another trainer.eval_every." in output
    assert first_steps(arms["none"][0]) == [1]
    assert first_steps(arms["SIGTERM"][0])[1] > 1
    assert {weights_of(arms[name][0]) for name in ("SIGTERM", "none", "killed")} == {weights_of(alone)}
    assert arms_in(tmp_path)["killed"][1].nelbo == read_metrics(alone)[-1]["val/nelbo"]
    assert not list(tmp_path.glob("*/.sweep-*"))


def test_an_arm_of_the_first_release_is_known_by_its_overrides():
    folder = ROOT / "tests/released/v1/sweep/seed-1_5026d9f043"
    stored = Arm.read(folder)

    def fingerprint(*overrides):
        typed = ["recipe=auto", *stored.overrides, *overrides]
        arm = replace(stored, fingerprint="new", overrides=typed, release=__version__)
        return with_stored_identity(arm, folder.with_name("new"), ["seed"]).fingerprint

    assert fingerprint() == fingerprint("trainer.eval_every=7", "run_dir=moved") == "5026d9f043"
    assert fingerprint("seed=0") == "8343ecb2a0"
    for change in ("seed=2", "optimizer.cautious=true", "tweaks=truncate", "recipe=mine"):
        assert fingerprint(change) == "new"


@pytest.mark.slow
def test_a_finished_arm_outlives_a_new_key_but_not_a_change_of_its_data(sweep, tmp_path):
    keys = ["-m", "run_dir=sweep", "data.path=book.txt", "trainer.steps=1"]
    (tmp_path / "book.txt").write_text(str(list(range(300))))
    assert sweep(*keys, "seed=0")[0] == 0

    # As it was stored before the group `task` existed.
    (folder,) = tmp_path.glob("sweep/run_*")
    arm = Arm.read(folder)
    config = {key: value for key, value in arm.config.items() if key != "task"}
    choices = {group: option for group, option in arm.choices.items() if not group.startswith("task")}
    arm = replace(arm, config=config, choices=choices, fingerprint=settings.fingerprint(config, []))
    arm.write(shutil.move(folder, arm_folder(folder.parent, arm.name, arm.fingerprint)))
    assert "Arms: 1 finished earlier, 1 finished\n" in sweep(*keys, "seed=0,1")[1]
    assert [len(row.arm.finals) for row in compare(find_runs("sweep")).rows] == [2]

    (tmp_path / "book.txt").write_text(str(list(range(300, 600))))
    code, output = sweep(*keys, "seed=0")
    assert code == 1 and "trained on other content" in output


@pytest.mark.slow
def test_a_folder_that_the_user_names_is_not_taken_for_another_arms(sweep, tmp_path):
    code, output = sweep("-m", "optimizer.lr=0.1,0.2", "run_dir='runs/${seed}'", "trainer.steps=1")
    assert code == 1
    assert "holds an arm with another optimizer.lr." in output
    assert Arm.read(tmp_path / "runs/0").ending.status == "finished"
    code, output = sweep("-m", "seed=0,1", "run_dir=runs/0")
    assert code == 1
    assert output.endswith("use run_dir=runs\n")


@pytest.mark.slow
def test_an_impossible_value_is_refused_once_before_anything_is_written(sweep, tmp_path):
    code, output = sweep("-m", "seed=0,1", "optimizer.lr=-1")
    assert (code, output.count("optimizer.lr=-1 is not allowed")) == (1, 1)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_optuna_goes_on_after_a_diverged_trial(sweep, tmp_path):
    pytest.importorskip("hydra_plugins.hydra_optuna_sweeper")
    search = ["grid=search", "optimizer.weight_decay=0", "optimizer.lr=0.01,1e30", "hydra.sweeper.n_trials=3"]
    code, output = sweep(*search, "trainer.max_skipped_steps=2")
    arms = arms_in(tmp_path)
    assert (code, arms["1e+30"][1].status) == (1, "diverged"), output
    assert " earlier" in output  # two values in three trials
    best = yaml.safe_load((tmp_path / "multirun/search/optimization_results.yaml").read_text())
    assert best["best_value"] == read_metrics(arms["0.01"][0])[-1]["val/nelbo"]


@pytest.mark.slow
def test_submitit_requeues_a_preempted_arm_after_it_has_saved(sweep, alone, tmp_path, monkeypatch):
    pytest.importorskip("hydra_plugins.hydra_submitit_launcher")
    monkeypatch.setenv("MINE", "s3cret")
    keys = [HAZARD, "+time_sampling.what=SIGTERM_SIGUSR2", "+time_sampling.api_key=${oc.env:MINE}"]
    code, output = sweep("-m", "hydra/launcher=submitit_local", *keys)
    assert not [file for file in tmp_path.rglob("*") if file.is_file() and b"s3cret" in file.read_bytes()]
    ((run, ending),) = arms_in(tmp_path).values()
    assert (code, ending.status) == (0, "finished"), output
    assert "Arms: 1 finished\n" in output
    assert first_steps(run)[1] > 1
    assert weights_of(run) == weights_of(alone)


def test_an_arm_is_known_by_what_shapes_its_result(tmp_path):
    config = config_of()

    def fingerprint(swept=(), **groups):
        return settings.fingerprint(config | {key: config[key] | groups[key] for key in groups}, swept)

    same = [fingerprint(save={"every": 7}), fingerprint(hardware={"processes": 2}), fingerprint(["seed"])]
    same += [fingerprint(trainer={"samples_per_class": 1}), fingerprint(data={"stage_dir": "/scratch/7"})]
    assert {*same, fingerprint(trainer={"grad_clip": 1})} == {fingerprint()}
    others = [
        fingerprint(trainer={"steps": 7}),
        fingerprint(trainer={"eval_tokens": 7}),
        fingerprint(masking={"power": 2}),
        fingerprint(hardware={"precision": "bf16"}),
        fingerprint(["hardware"], hardware={"processes": 2}),
        fingerprint(["hardware"], hardware={"processes": 4}),
    ]
    assert len({fingerprint(), *others}) == 7
    folder = arm_folder(tmp_path, f"data.path=../{'é/x' * 200},seed=1", "0a")
    folder.mkdir()
    assert arm_folder(tmp_path, "masking=linear", "0a") == folder
    assert folder.parent == tmp_path


@pytest.mark.parametrize(("grid", "arms"), [("optimizers", 30), ("masking", 15)])
def test_a_named_grid_has_a_folder_of_its_own(grid, arms):
    plan = multirun.read(command.CONF, "train", [], [f"grid={grid}"])
    assert (str(plan.folder), plan.batch, plan.swept[-1]) == (f"multirun/{grid}", arms, "seed")


def test_a_sweep_over_a_group_takes_a_glob_and_a_key_that_the_default_lacks():
    plan = multirun.read(command.CONF, "train", ["-m"], ["masking=glob([geo*,clip*])", "++masking.low=0.1"])
    assert (plan.batch, plan.first["masking"]) == (
        2,
        config_of("masking=clipped", "masking.low=0.1")["masking"],
    )


@pytest.mark.slow
def test_divergence_on_a_rank_reaches_the_sweep_whatever_its_words(tmp_path):
    (tmp_path / "probe.py").write_text(
        "from mdlm.errors import Diverged\ndef fail(text): raise Diverged(text)"
    )
    job = {"function": "probe:fail", "argument": "no bound", "path": [str(tmp_path), *sys.path]}
    (tmp_path / f"0.{worker.JOB}").write_text(json.dumps(job))
    subprocess.run(
        [sys.executable, "-m", worker.__name__, tmp_path, str(os.getpid())],
        env=environment(RANK="0", LOCAL_RANK="0"),
    )
    assert process.ending_of(launch._first_failure(tmp_path, {0: 1})) == Ending("diverged", reason="no bound")
    assert process.ending_of(UserError("Training diverged.txt does not exist")).status == "failed"


@pytest.mark.slow
def test_a_secret_stays_out_of_the_sweeps_folder(sweep, tmp_path):
    keys = [HAZARD, "+time_sampling.what=none", "+time_sampling.api_key=choice(s3cret)", "trainer.steps=1"]
    assert sweep("-m", *keys, "run_dir=sweep")[0] == 0
    assert len(list(tmp_path.glob("sweep/time_sampling.api_key*/arm.json"))) == 1
    files = [path for path in (tmp_path / "sweep").rglob("*") if path.is_file()]
    assert not [file for file in files if b"s3cret" in bytes(file) + file.read_bytes()]


def test_trials_never_share_a_gpu(tmp_path):
    def take(count, held):
        return acquire(tmp_path, ["4", "5", "MIG-GPU-a/1/0"], count, held, should_stop=lambda: True)

    with ExitStack() as held:
        assert [take(count, held) for count in (2, 2, 1)] == [["4", "5"], None, ["MIG-GPU-a/1/0"]]
    with ExitStack() as held:
        assert len(take(3, held)) == 3


@pytest.mark.slow
def test_beside_a_gpu_an_arm_starts_afresh_and_sees_only_its_own():
    probe = (
        "import os, sys; raise ArithmeticError(os.environ['CUDA_VISIBLE_DEVICES'], 'torch' in sys.modules)"
    )
    try:
        ending = process.run_in_child(functools.partial(exec, probe, {}), ["3", "5"], None, lambda: False)
    finally:
        multiprocessing.set_start_method(None, force=True)
    assert ending.reason.endswith("('3,5', False)")
