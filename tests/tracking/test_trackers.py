"""Each tracker's own files, read back and compared with metrics.jsonl."""

import json
import shutil
import struct
import sys
import threading
from unittest import mock

import pytest

from mdlm.errors import UserError
from mdlm.tracking import LocalTracker, Run, Tracker, WandbTracker, asynchronous, read_metrics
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


def test_wandb_gets_again_what_a_kill_may_have_cost_it(service, tmp_path):
    keys = ["tracker=wandb", "lr_schedule=constant"]
    with mock.patch.object(WandbTracker, "close"):
        train(tmp_path, *keys, "trainer.steps=3")
    sys.modules["wandb"].teardown()
    train(tmp_path, *keys)
    _, (_, rows, _) = wandb_starts(tmp_path)
    assert rows == read_metrics(tmp_path)


@pytest.mark.parametrize("status", [200, 401, 503])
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


def test_tensorboard_has_each_step_once_after_a_resume(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    local = stop_and_resume(tmp_path, "tracker=tensorboard")
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    for name in local[-1].keys() - {"step"}:
        found = {event.step: event.value for event in events.Scalars(name)}
        assert len(found) == len(events.Scalars(name))
        assert found == pytest.approx({record["step"]: record[name] for record in local if name in record})
    (sample,) = events.Tensors("samples/text_summary")[-1:]
    assert (sample.step, b"prompt: to" in sample.tensor_proto.string_val[0]) == (6, True)


def test_aim_is_one_run_after_a_resume_beside_another_tracker(tmp_path):
    aim = pytest.importorskip("aim", reason="Aim has no build for this Python")
    keys = ["tracker=[aim,tensorboard]", f"tracker.aim.repo={tmp_path}", "group=study", "tags=[a]"]
    local = stop_and_resume(tmp_path / "run", *keys)
    repo = aim.Repo.from_path(str(tmp_path))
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
    assert len(list((tmp_path / "run" / "tensorboard").iterdir())) == 2


class Moody(Tracker):
    """Raises or hangs in the method that it is told to."""

    patience, released, heard = 0.2, threading.Event(), []

    def __init__(self, raises=None, hangs=None, api_key=None):
        self.raises, self.hangs = raises, hangs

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


def test_a_tracker_that_fails_or_hangs_costs_only_a_warning(tmp_path, caplog, monkeypatch):
    train(tmp_path / "plain")
    moods = {
        "raises=open": (["could not start (OSError: the planted fault)"], ["open"]),
        "raises=log": (["failed"], ["open", 1, 2, 3, 4, 5, 6, "done"]),
        "hangs=close": (["did not finish in 0.2 s"], ["open", 1, 2, 3, 4, 5, 6, "done"]),
        "hangs=open": (["is too far behind", "did not finish"], ["open"]),
    }
    for mood, (warnings, heard) in moods.items():
        caplog.clear()
        monkeypatch.setattr(asynchronous, "_BACKLOG", 3 if mood == "hangs=open" else 99)
        train(tmp_path / mood, f"+tracker.mine._target_={__name__}.Moody", f"+tracker.mine.{mood}")
        assert weights_of(tmp_path / mood) == weights_of(tmp_path / "plain")
        assert [caplog.text.count(f"The mine tracker {warning}") for warning in warnings] == [1] * len(
            warnings
        )
        assert Moody.heard == heard
    Moody.released.set()
    for thread in threading.enumerate():
        if thread.name == "mine":
            thread.join()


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
