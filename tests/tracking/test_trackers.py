"""Each tracker's own files, read back and compared with metrics.jsonl."""

import importlib.util
import json
import runpy
import shutil
import struct
import sys
import threading
from unittest import mock

import pytest

from mdlm.errors import UserError
from mdlm.tracking import AsyncTracker, LocalTracker, Run, Tracker, WandbTracker, read_metrics, services
from tests.toys import spec_of, train, weights_of

KEY = "0123456789" * 4
SAMPLED = ["trainer.prompts=[to]", "trainer.sample_length=4"]


def stop_and_resume(run, *keys):
    """Saves step 3, logs on to step 4, loses that, and runs steps 4 to 6."""
    keys = ["lr_schedule=constant", "save.every=3", *SAMPLED, *keys]
    train(run, *keys, "trainer.steps=4")
    shutil.rmtree(run / "checkpoints" / "step_00000004")
    train(run, *keys)
    return read_metrics(run)


def wandb_records(file):
    """A run file is a LevelDB log of protobuf records, after a header of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, payload, block = file.read_bytes(), 7, b"", 2**15
    while at + 7 <= len(data):
        _, size, kind = struct.unpack_from("<IHB", data, at)
        payload, at = payload + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):  # a whole record, or the last part of one
            yield Record.FromString(payload)
            payload = b""
        at += -at % block if -at % block < 7 else 0


def wandb_starts(run_dir):
    """For each start of the run: wandb's description of it, its rows of metrics, and all its records."""
    for file in sorted(run_dir.glob("wandb/offline-run-*/*.wandb"), key=lambda file: file.stat().st_mtime_ns):
        records = list(wandb_records(file))
        rows = [
            {
                item.key or ".".join(item.nested_key): json.loads(item.value_json)
                for item in record.history.item
            }
            for record in records
        ]
        rows = [{key: row[key] for key in row if key[0] != "_"} for row in rows if "train/loss" in row]
        yield next(record.run for record in records if record.HasField("run")), rows, records


@pytest.mark.slow
def test_wandb_is_one_run_across_a_resume_and_another_after_a_fork(service, tmp_path, caplog):
    run = tmp_path / "run"
    where = ["tracker.wandb.entity=team", "tracker.wandb.project=mine"]
    local = stop_and_resume(run, "tracker=wandb", "group=study", "tags=[a,b]", *where)
    assert "wandb is offline: it has no key" in caplog.text
    (first, before, _), (second, after, records) = wandb_starts(run)
    assert first.run_id == second.run_id
    assert ([row["step"] for row in before], before[:3] + after) == ([1, 2, 3, 4], local)
    assert (second.entity, second.project) == ("team", "mine")
    assert (second.display_name, second.run_group, second.tags) == ("run", "study", ["a", "b"])
    config = {item.key: json.loads(item.value_json) for item in second.config.update}
    assert config["trainer"]["steps"] == 6
    assert [record.metric.step_metric for record in records if record.metric.glob_name == "*"] == ["step"]
    tables = [json.loads(file.read_text()) for file in run.glob("wandb/*/files/media/table/samples*")]
    sample = (run / "samples" / "step_00000006.txt").read_bytes().decode()
    assert [[6, "to", sample[2:-1]]] in [table["data"] for table in tables]

    keys = ["tracker=wandb", "lr_schedule=constant", "trainer.steps=7"]
    train(tmp_path / "tuned", *keys, f"init_from={run}", "name=tuned on more")
    train(tmp_path / "forked", *keys, f"resume_from={run}")
    train(tmp_path / "moved", *keys, *(f"{key}={run / 'checkpoints'}" for key in ("save.dir", "resume_from")))
    train(tmp_path / "moved", *keys, f"save.dir={run / 'checkpoints'}")  # it has finished, and adds nothing
    ((tuned, _, _),), ((forked, _, _),), ((moved, _, _),) = (
        wandb_starts(tmp_path / name) for name in ("tuned", "forked", "moved")
    )
    assert len({first.run_id, tuned.run_id, forked.run_id}) == 3
    assert (moved.run_id, tuned.display_name) == (first.run_id, "tuned on more")
    assert not service.requests


@pytest.mark.slow
def test_wandb_gets_again_what_a_kill_may_have_cost_it(service, tmp_path):
    keys = ["tracker=wandb", "lr_schedule=constant"]
    with mock.patch.object(WandbTracker, "close"):
        train(tmp_path, *keys, "trainer.steps=3")
    sys.modules["wandb"].teardown()
    train(tmp_path, *keys)
    _, (_, rows, _) = wandb_starts(tmp_path)
    assert rows == read_metrics(tmp_path)


@pytest.mark.parametrize("status", [200, 401, 503])
@pytest.mark.slow
def test_wandb_with_a_key_uploads_or_goes_offline_and_keeps_secrets(
    service, tmp_path, monkeypatch, caplog, status
):
    secret = "+tracker.mine.api_key=hunter2"
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    monkeypatch.setattr(sys, "argv", ["mdlm", secret])
    service.status, run = status, tmp_path / "run"
    mine = [f"+tracker.mine._target_={__name__}.Moody", secret, "name='seed=1,tracker.mine.api_key=hunter2'"]
    train(run, "tracker=wandb", f"tracker.wandb.timeout={1 if status == 503 else 20}", *mine)
    if status == 200:
        parts = [request.get("files", {}).get("wandb-history.jsonl") for _, request in service.requests]
        rows = [json.loads(line) for part in parts if part for line in part["content"]]
    else:
        ((_, rows, _),) = wandb_starts(run)
    assert [row["train/loss"] for row in rows] == [record["train/loss"] for record in read_metrics(run)]
    assert ("wandb is offline" in caplog.text) == (status != 200)
    written = b"".join(file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
    for text in (KEY, "hunter2"):
        assert text.encode() not in written
        assert text not in caplog.text + json.dumps(service.requests)


@pytest.fixture(scope="module")
def resumed(tmp_path_factory):
    """A resumed run with TensorBoard and, where it has a build, Aim. Its repository is the folder's parent."""
    folder = tmp_path_factory.mktemp("resumed") / "run"
    keys = ["tracker=tensorboard"]
    if importlib.util.find_spec("aim"):
        keys = ["tracker=[aim,tensorboard]", f"tracker.aim.repo={folder.parent}"]
    stop_and_resume(folder, *keys, "group=study", "tags=[a]")
    return folder


@pytest.mark.slow
def test_tensorboard_has_each_step_once_after_a_resume(resumed):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    local = read_metrics(resumed)
    events = EventAccumulator(str(resumed / "tensorboard")).Reload()
    for name in local[-1].keys() - {"step"}:
        found = {event.step: event.value for event in events.Scalars(name)}
        assert len(found) == len(events.Scalars(name))
        assert found == pytest.approx({record["step"]: record[name] for record in local if name in record})
    (sample,) = events.Tensors("samples/text_summary")[-1:]
    assert (sample.step, b"prompt: to" in sample.tensor_proto.string_val[0]) == (6, True)


@pytest.mark.slow
def test_aim_is_one_run_after_a_resume_beside_another_tracker(resumed):
    aim = pytest.importorskip("aim", reason="Aim has no build for this Python")
    local = read_metrics(resumed)
    repo = aim.Repo.from_path(str(resumed.parent))
    (only,) = repo.list_all_runs()
    run = aim.Run(only, repo=repo)
    assert (run.name, run.experiment, run.tags, run["config"]["trainer"]["steps"]) == (
        "run",
        "study",
        ["a"],
        6,
    )
    for name in ("train/loss", "train/loss_smoothed", "perf/tokens_per_s", "tokens"):
        steps, values = run.get_metric(name, aim.storage.context.Context({})).data.view("val").items_list()
        found = {step: value for step, (value,) in zip(steps, zip(*values, strict=True), strict=True)}
        assert found == {record["step"]: record[name] for record in local}
    assert (
        "prompt: to"
        in run.get_text_sequence("samples", aim.storage.context.Context({})).values.last_value().data
    )
    run.close()
    assert len(list((resumed / "tensorboard").iterdir())) == 2


class Moody(Tracker):
    """Raises or hangs in the method that it is told to."""

    patience, heard = 0.2, []

    def __init__(self, raises=None, hangs=None, api_key=None):
        self.raises, self.hangs, self.released = raises, hangs, threading.Event()

    def act(self, method, what):
        self.heard.append(what)
        if method == self.hangs:
            self.released.wait(60)
        if method == self.raises:
            raise OSError("the planted fault")

    def open(self, run):
        self.heard.clear()
        self.act("open", "open")

    def log(self, step, metrics):
        self.act("log", step)

    def close(self, failed):
        self.act("close", "failed" if failed else "done")


@pytest.mark.parametrize(
    ("mood", "warnings", "heard"),
    [
        ({"raises": "open"}, ["could not start (OSError: the planted fault)"], ["open"]),
        ({"raises": "log"}, ["failed"], ["open", 1, 2, 3, "done"]),
        ({"hangs": "close"}, ["did not finish in 0.2 s"], ["open", 1, 2, 3, "done"]),
        ({"hangs": "open"}, ["is too far behind", "did not finish"], ["open"]),
    ],
)
def test_a_tracker_that_fails_or_hangs_costs_only_a_warning(tmp_path, caplog, mood, warnings, heard):
    tracker = AsyncTracker("mine", Moody(**mood))
    tracker.open(Run("id", "run", None, [], {}, tmp_path, done_steps=0))
    for step in range(1, 20_000 if mood == {"hangs": "open"} else 4):
        tracker.log(step, {})
    tracker.close(failed=False)
    assert [caplog.text.count(f"The mine tracker {warning}") for warning in warnings] == [1] * len(warnings)
    assert Moody.heard == heard
    tracker.tracker.released.set()
    tracker.thread.join()


@pytest.mark.slow
def test_a_run_learns_the_same_beside_a_tracker_that_fails(tmp_path, caplog):
    train(tmp_path / "plain")
    train(tmp_path / "failing", f"+tracker.mine._target_={__name__}.Moody", "+tracker.mine.raises=log")
    assert weights_of(tmp_path / "failing") == weights_of(tmp_path / "plain")
    assert (caplog.text.count("The mine tracker failed"), Moody.heard) == (
        1,
        ["open", 1, 2, 3, 4, 5, 6, "done"],
    )


def test_a_trackers_package_is_not_imported_before_it_is_opened(monkeypatch):
    for package in ("wandb", "aim", "tensorboard", "torch.utils.tensorboard"):
        monkeypatch.setitem(sys.modules, package, None)
    assert "WandbTracker" in runpy.run_path(services.__file__)


@pytest.mark.slow
def test_a_tracker_is_told_that_a_run_diverged(tmp_path):
    keys = [f"+tracker.mine._target_={__name__}.Moody", "optimizer.lr=1e30", "trainer.max_skipped_steps=1"]
    with pytest.raises(UserError, match="diverged"):
        train(tmp_path, *keys, "diagnostics=layers")
    assert Moody.heard[-2:] == [read_metrics(tmp_path)[-1]["step"], "failed"]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("tracker=aim", "tracker=aim needs the aim package.*pip install aim"),
        ("tracker=wanb", "Did you mean wandb"),
        ("tracker=wandb tracker.wandb.project=a/b", "tracker.wandb.project=a/b is not allowed"),
        ("+tracker.mine=1", "tracker.mine is not a Tracker"),
        ("diagnostics=memory", "records CUDA's allocator, and this run is on cpu"),
        ("diagnostics=reconstruction diagnostics.reconstruction.rates=[0]", "greater than 0"),
    ],
)
@pytest.mark.slow
def test_a_mistake_is_named_before_any_work(monkeypatch, mistake, message):
    monkeypatch.setitem(sys.modules, "aim", None)
    with pytest.raises(UserError, match=message):
        spec_of(*mistake.split())


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.replace("\n", "\n\0\0{\n", 1).encode(),
        lambda text: text.replace("\n", "\r\n").rstrip().encode("utf-8-sig"),
        lambda text: (text + '{"step": 4, "lo').encode(),
    ],
)
def test_a_damaged_or_edited_log_loses_no_record_in_a_resume(tmp_path, saved):
    lines = [json.dumps({"step": step, "loss": 1 / step}) + "\n" for step in (1, 2, 3, 4)]
    (tmp_path / "metrics.jsonl").write_bytes(saved("".join(lines[:3])))
    tracker = LocalTracker()
    tracker.open(Run("id", "run", None, [], {}, tmp_path, done_steps=3))
    tracker.log(4, {"loss": 1 / 4})
    assert (tmp_path / "metrics.jsonl").read_text() == "".join(lines)
