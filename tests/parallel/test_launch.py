"""Real processes: starting, joining, failing and being killed."""

import json
import queue
import random
import re
import signal
import socket
import time
from contextlib import ExitStack

import psutil
import pytest
import torch.distributed as dist

from mdlm.checkpoint import folders
from mdlm.evals.validation import Validation
from mdlm.parallel import cluster, worker
from mdlm.parallel.world import Watchdog
from mdlm.tracking import read_metrics
from tests.parallel.forks import Command, finish
from tests.toys import command_line, train, weights_of

pytestmark = pytest.mark.slow

HAZARD = ["time_sampling._target_=tests.parallel.ranks.Hazard", "trainer.steps=12"]
KILLED = "trainer.steps=26 trainer.eval_every=7 trainer.ema_decay=0.9 curriculum=slm388 save.every=2"


def start(*overrides, cwd, launcher=(), **variables):
    return Command(command_line(*overrides, launcher=launcher), cwd, **variables)


def wait_until(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def have_ended(processes):
    return not any(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in processes)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def losses(run):
    return [record["train/loss"] for record in read_metrics(run)]


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    run = tmp_path_factory.mktemp("alone")
    train(run, *HAZARD)
    return run


@pytest.mark.parametrize("processes", [1, 2])
def test_a_killed_run_ends_as_an_unbroken_one(tmp_path, processes):
    keys = [*KILLED.split(), f"hardware.processes={processes}"]
    unbroken, killed = tmp_path / "unbroken", tmp_path / "killed"
    finish(start(*keys, f"run_dir={unbroken}", cwd=tmp_path))
    chance = random.Random(0)
    for _ in range(2):
        step = len(read_metrics(killed)) + 4
        command = start(*keys, f"run_dir={killed}", cwd=tmp_path)
        command.read(until=f"step {step}/")
        time.sleep(chance.uniform(0, 0.03))
        ranks = psutil.Process(command.process.pid).children(recursive=True)
        assert len(ranks) >= processes or processes == 1
        command.signal(signal.SIGKILL)  # the parent alone: its ranks must follow by themselves
        finish(command, code=-signal.SIGKILL)
        wait_until(lambda ranks=ranks: have_ended(ranks), seconds=10)
        assert not (killed / "model").exists()
    finish(start(*keys, f"run_dir={killed}", cwd=tmp_path))

    def metrics(run):
        return [
            {key: value for key, value in line.items() if "perf/" not in key} for line in read_metrics(run)
        ]

    assert weights_of(killed) == weights_of(unbroken)
    assert metrics(killed) == metrics(unbroken)
    assert len(metrics(killed)) == 26
    assert len(json.loads((killed / "run.json").read_text())["starts"]) == 3


def test_ranks_in_new_interpreters_learn_what_one_process_does(alone, tmp_path):
    """The ranks of all other tests here are forks."""
    assert train(tmp_path, *HAZARD, "hardware=cpu2")["finished"]
    assert losses(tmp_path) == pytest.approx(losses(alone), rel=1e-5)


@pytest.mark.parametrize(
    ("hazard", "message"),
    [("raise 1 4", "ArithmeticError: the planted bug"), ("SIGKILL 1 4", "Rank 1 was killed")],
)
def test_a_failing_rank_stops_all_and_is_shown_once(tmp_path, hazard, message):
    (tmp_path / "pids").mkdir()
    output = finish(
        start(*HAZARD, "hardware=cpu2", cwd=tmp_path, HAZARD=hazard, PIDS=str(tmp_path / "pids")), code=1
    )
    assert output.count(message) == 1
    assert output.count("Traceback") <= 1, output
    pids = [int(file.name) for file in (tmp_path / "pids").iterdir()]
    assert len(pids) == 2
    assert not any(map(psutil.pid_exists, pids))


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT", "SIGHUP"])
def test_a_signal_saves_and_the_run_goes_on_from_there(alone, tmp_path, monkeypatch, name):
    monkeypatch.setenv("HAZARD", f"{name} 0 7")
    assert train(tmp_path, *HAZARD)["stopped_by"] == "a signal"
    assert folders.step_of(folders.finished(tmp_path / "checkpoints")[0]) == len(losses(tmp_path)) < 12
    monkeypatch.delenv("HAZARD")
    train(tmp_path, *HAZARD)
    assert weights_of(tmp_path) == weights_of(alone)


def test_a_signal_in_the_last_step_lets_the_run_finish_and_is_reported(alone, tmp_path, monkeypatch):
    def validate(self):
        signal.raise_signal(signal.SIGTERM)
        return {"val/nelbo": 1.5}

    monkeypatch.setattr(Validation, "__call__", validate)
    assert train(tmp_path, *HAZARD) == {"nelbo": 1.5, "finished": True, "stopped_by": "a signal"}
    assert weights_of(tmp_path) == weights_of(alone)


def test_a_run_saves_when_torchrun_dies_of_slurms_warning_and_its_terminal_is_gone(tmp_path):
    launcher = ["-m", "torch.distributed.run", "--master-addr", "127.0.0.1", "--master-port", free_port()]
    torchrun = start(
        "run_dir=run", "trainer.steps=100000", "save.every=null", cwd=tmp_path, launcher=launcher
    )
    torchrun.read(until="step 2/")
    ranks = psutil.Process(torchrun.process.pid).children()
    torchrun.pipe.close()
    torchrun.signal(signal.SIGUSR1)
    torchrun.process.join()
    wait_until(lambda: have_ended(ranks))
    assert folders.step_of(folders.finished(tmp_path / "run/checkpoints")[0]) == len(losses(tmp_path / "run"))


@pytest.mark.parametrize("trouble", ["silent", "behind"])
def test_a_late_rank_is_named_and_then_given_up_on(trouble, capsys, monkeypatch):
    store, errors = dist.HashStore(), queue.SimpleQueue()
    monkeypatch.setattr(worker, "abort", lambda error, shown: errors.put(str(error)))
    watchdogs = [Watchdog(store, rank, 3, timeout=0.6, store_on_rank_0=False) for rank in range(3)]
    with ExitStack() as running:
        for watchdog in watchdogs:
            watchdog.step = 4 if trouble == "behind" and watchdog.rank == 1 else 5
            if trouble == "behind" or watchdog.rank != 1:
                running.enter_context(watchdog.running())
        assert re.search(r"for rank 1, late.*hardware.timeout=0.6", errors.get(timeout=60))
    assert "warning: Waiting for rank 1, late" in capsys.readouterr().err


def test_a_multirun_starts_ranks_for_each_arm_and_a_signal_ends_it_cleanly(alone, tmp_path):
    sweep = start(
        "-m",
        "trainer.steps=12,100000,5",
        "hardware=a100x4",
        "hardware.device=cpu",
        "hardware.processes=2",
        cwd=tmp_path,
    )
    sweep.read(until="step 2/100")
    sweep.signal(signal.SIGTERM)
    assert finish(sweep, code=75).count("stopped on a signal") == 1
    second, first = sorted(path.parent for path in tmp_path.rglob("config.yaml"))
    assert losses(first) == pytest.approx(losses(alone), rel=1e-5)
    assert folders.step_of(folders.finished(second / "checkpoints")[0]) == len(losses(second))


def test_two_nodes_train_together_under_torchrun(alone, tmp_path):
    torchrun = (
        f"-m torch.distributed.run --nnodes 2 --master-addr 127.0.0.1 --master-port {free_port()}".split()
    )
    nodes = []
    for node in "01":
        nodes.append(
            start(
                "-m", "trainer.steps=12", "seed=0,1", cwd=tmp_path, launcher=[*torchrun, "--node-rank", node]
            )
        )
        time.sleep(1.1)  # their clocks name different folders
    output = finish(*nodes)
    assert len(list(tmp_path.glob("multirun/*/*"))) == 1
    first, _ = sorted(path.parent for path in tmp_path.rglob("config.yaml"))
    assert losses(first) == pytest.approx(losses(alone), rel=1e-5)
    assert output.count("2 × cpu") == output.count("step 12/12  loss") == 2


@pytest.mark.parametrize(("nodes", "keys"), [(1, ""), (2, "hardware.nodes=2 hardware.processes=1")])
def test_tasks_of_srun_join_in_one_folder(alone, tmp_path, nodes, keys):
    """With one task a node, each starts that node's ranks; otherwise each task is a rank."""
    slurm = {
        "SLURM_STEP_NUM_TASKS": "2",
        "SLURM_STEP_NUM_NODES": str(nodes),
        "SLURM_STEP_NODELIST": "localhost",
    }
    slurm["MASTER_PORT"] = free_port()
    tasks = [
        start("trainer.steps=12", *keys.split(), cwd=tmp_path, SLURM_PROCID=task, SLURM_LOCALID=task, **slurm)
        for task in "01"
    ]
    assert finish(*tasks).count("2 × cpu") == 1
    (run,) = (tmp_path / "runs").iterdir()
    assert losses(run) == pytest.approx(losses(alone), rel=1e-5)


def test_a_mistake_under_a_launcher_is_shown_once(tmp_path):
    group = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    ranks = [start("hardware=cpu4", cwd=tmp_path, RANK=rank, LOCAL_RANK=rank, **group) for rank in "01"]
    output = finish(*ranks, code=1)
    assert output.count("The launcher started 2 processes") == 1
    assert "Traceback" not in output


@pytest.mark.parametrize(
    ("hosts", "first"), [("gpu[03-06,09],big1", "gpu03"), ("a1,b[1-2]", "a1"), ("r[1-2]n[07,9]", "r1n07")]
)
def test_the_first_host_of_a_slurm_list(hosts, first):
    assert cluster.first_host(hosts) == first
