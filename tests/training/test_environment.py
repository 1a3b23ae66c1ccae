"""No value from the environment is stored, and a run that continues reads it again."""

import sys
from pathlib import Path

import pytest

import mdlm
import mdlm.train
from mdlm.config import environment
from mdlm.config.command import compose
from mdlm.core import console
from mdlm.errors import UserError
from mdlm.export import export
from mdlm.models import Transformer
from mdlm.reports import compare, find_runs
from mdlm.tracking import Tracker
from tests.toys import arguments, config_of, train, train_as_typed

pytestmark = pytest.mark.slow

VALUE = "correct horse"


class Listener(Tracker):
    heard = None

    def __init__(self, word: str, api_key: str = ""):
        self.word = word

    def open(self, run):
        Listener.heard = self.word, repr(run)

    def log(self, step, metrics):
        raise ValueError(f"{self.word} was refused")


class Model(Transformer):
    def __init__(self, vocabulary, word, **keys):
        super().__init__(vocabulary, **keys)
        self.word = word


def test_values_reach_the_classes_and_nothing_else(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(console, "start_logging", lambda: None)
    monkeypatch.setenv("WORD", VALUE)
    monkeypatch.setenv("RATE", "0.0012345")
    monkeypatch.setenv("MY_TOKEN", "the shell put this here")
    keys = [f"+tracker.mine._target_={__name__}.Listener", "+tracker.mine.word=${oc.env:WORD}"]
    keys += [f"model._target_={__name__}.Model", "+model.word=${oc.env:WORD}", "optimizer.lr=${oc.env:RATE}"]
    keys += [
        "tags=['a ${oc.env:WORD}']",
        "group=the shell put this here",
        "name=${oc.env:TEXT}",
        "run_dir=run",
    ]
    monkeypatch.setattr(sys, "argv", ["mdlm", *arguments(*keys, "trainer.steps=1")])
    mdlm.train.main()
    export("run", "release", "float32")
    word, run = Listener.heard
    stored = "".join(file.read_text("latin-1") for file in Path().rglob("*") if file.is_file()) + run
    assert word == mdlm.load("release", trust_code=True).model.word == VALUE
    assert VALUE not in stored and "0.0012345" not in stored and "shell put" not in stored
    console.error(f"{VALUE} is wrong")
    assert VALUE not in capsys.readouterr().err

    monkeypatch.setenv("RATE", "0.5")
    with pytest.raises(UserError, match=r"optimizer.lr: \$\{oc.env:RATE\} \(digest"):
        train_as_typed("run_dir=run", "trainer.steps=2")
    monkeypatch.delenv("RATE")
    with pytest.raises(UserError, match=r"optimizer.lr is read from the environment.*RATE"):
        train_as_typed("run_dir=run", "trainer.steps=2")
    monkeypatch.setenv("WORD", "battery staple")
    train_as_typed("run_dir=run", "trainer.steps=2", "optimizer.lr=0.1", "allow_changes=true")
    assert Listener.heard[0] == "battery staple" and "name='${oc.env:TEXT}'" in Listener.heard[1]
    assert "battery" not in Path("run/config.yaml").read_text() + Path("run/model/config.json").read_text()


def test_a_value_is_followed_through_references_and_decoding(monkeypatch):
    monkeypatch.setenv("LOW", "0.125")
    config = config_of(
        "masking=clipped", "masking.low='${oc.decode:${oc.env:LOW}}'", "tags=['${masking.low}!']"
    )
    stored = environment.for_storage(config)
    assert config["objective"]["schedule"]["low"] == 0.125 and "0.125" not in str(stored)
    assert environment.restore(stored) == config


def test_a_report_tells_runs_apart_by_what_their_variables_held(tmp_path, monkeypatch):
    for rate in ("0.01", "0.02"):
        monkeypatch.setenv("RATE", rate)
        train(tmp_path / rate[-1], "optimizer.lr=${oc.env:RATE}", "trainer.steps=1")
    assert len(compare(find_runs(tmp_path)).rows) == 2


def test_a_typed_secret_is_starred_out_and_must_be_given_again(tmp_path):
    keys = [
        f"+tracker.mine._target_={__name__}.Listener",
        "+tracker.mine.word=a",
        "+tracker.mine.api_key=hunter2",
    ]
    train_as_typed(*arguments(*keys, f"run_dir={tmp_path}", "trainer.steps=1"))
    with pytest.raises(UserError, match=r"tracker.mine.api_key is a secret"):
        train_as_typed(f"run_dir={tmp_path}")
    words = ["+tracker.a.secret_key=hunter2", "+tracker.b={user:me,password:hunter2}"]
    assert "hunter2" not in str(environment.overrides_for_storage(words))
    assert "hunter2" not in str(environment.for_storage(compose("train", words)))
