"""What earlier releases stored still opens, and what they learned is still learned."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch

import mdlm
import mdlm.train
from mdlm import export, report
from mdlm.config.command import compose
from mdlm.data import Files
from mdlm.errors import UserError
from mdlm.interop.locate import locate
from mdlm.tracking import read_metrics
from tests.checkpoint.runs import train_as_typed
from tests.hub.conftest import hub, said  # noqa: F401
from tests.hub.loopback import Repo, contents_of
from tests.released import make
from tests.toys import ROOT

HERE = Path(__file__).parent
RELEASES = sorted(file.parent for file in HERE.glob("*/expected.json"))


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def expected(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "stored"))
    return json.loads(Path("expected.json").read_text())


def losses(*keys, run_dir):
    train_as_typed(*keys, f"run_dir={run_dir}")
    return [record["train/loss"] for record in read_metrics(Path(run_dir))]


def test_each_format_has_a_stored_example_of_its_present_version():
    source = "".join(file.read_text() for file in (ROOT / "mdlm").rglob("*.py"))
    current = {
        (kind, int(version))
        for kind, version in re.findall(r'"(mdlm-[a-z]+)"(?:, |\n_?VERSION = )(\d+)', source)
    }
    stored = (json.loads(file.read_text()) for file in HERE.rglob("*.json"))
    assert len(current) >= 8
    assert current <= {(each.get("format"), each.get("version")) for each in stored if isinstance(each, dict)}


def test_a_run_a_checkpoint_and_an_export_give_their_logits(expected):
    export.main(compose("export", ["checkpoint=export", "output=again", "dtype=float32"]))
    for folder in ("run", "run/checkpoints/step_00000002", "export", "again"):
        logits = mdlm.load(folder).logits(make.IDS)[0, :, 32:40]
        torch.testing.assert_close(logits, torch.tensor(expected["logits"]))


def test_an_export_with_checksums_gives_the_logits_of_the_one_that_it_was_made_from():
    listed, unlisted = (mdlm.load(HERE / name).logits(make.IDS) for name in ("v2-checksums", "v1/export"))
    assert torch.equal(listed, unlisted)


def test_a_run_continues_from_its_shards_as_an_unbroken_one(expected):
    before = read_metrics(Path("run"))
    assert losses(*make.RUN, "trainer.steps=5", run_dir="run") == pytest.approx(expected["losses"], rel=1e-5)
    assert read_metrics(Path("run"))[:2] == before


@pytest.mark.parametrize("has_config", [True, False])
@pytest.mark.slow
def test_a_run_on_text_keeps_the_files_and_tokens_that_it_began_with(tmp_path, monkeypatch, has_config):
    """A new run would add BOS, read notes.md and source.txt, drop the copy, and split at <|endoftext|>."""
    monkeypatch.chdir(shutil.copytree(HERE / "v1-text", tmp_path / "stored"))
    unbroken = json.loads(Path("losses.json").read_text())
    if has_config:
        found = losses("trainer.steps=5", run_dir="run")
    else:
        keys = ["recipe=shakespeare", "data.path=corpus", "data.tokenizer=tokenizer", "resume_from=run"]
        found = unbroken[:2] + losses(*make.TINY, *keys, "trainer.steps=5", run_dir="other")
    assert found == pytest.approx(unbroken, rel=1e-5)


@pytest.mark.slow
def test_a_chat_run_whose_tokens_were_wrong_opens_and_is_told_how_to_go_on(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(HERE / "v1-chat", tmp_path / "stored"))
    assert mdlm.load("run").logits(make.IDS).isfinite().all()
    with pytest.raises(UserError, match=r"(?s)began under 0\.1\.0.*train again.*allow_changes=\[data\]"):
        losses("trainer.steps=3", run_dir="run")
    losses("trainer.steps=3", "allow_changes=[data]", run_dir="run")
    assert read_metrics(Path("run"))[-1]["step"] == 3
    assert "chat shards of 0.1.0" in Files(str(HERE / "v1/chat")).open().describe()


@pytest.mark.slow
def test_a_run_continues_from_its_copy_on_the_hub(hub, expected):  # noqa: F811
    hub.repos["models", "me/model"] = repo = Repo()
    repo.commit(
        {str(file.relative_to("hub")): file.read_bytes() for file in Path("hub").rglob("*") if file.is_file()}
    )
    found = losses(*make.RUN, "trainer.steps=5", "hub.repo_id=me/model", run_dir="elsewhere")
    assert found == pytest.approx(expected["losses"], rel=1e-5)
    assert read_metrics(Path("elsewhere"))[:2] == read_metrics(Path("run"))


@pytest.mark.slow
def test_a_model_is_taken_from_the_revision_that_is_named(hub, expected):  # noqa: F811
    hub.repos["models", "me/model"] = repo = Repo()
    repo.commit(contents_of(Path("export")))
    repo.tags["first"] = repo.head
    repo.commit({"README.md": b"The model is gone."})
    for revision in "first", repo.tags["first"]:
        logits = mdlm.load(locate(f"me/model@{revision}", "init_from")).logits(make.IDS)[0, :, 32:40]
        torch.testing.assert_close(logits, torch.tensor(expected["logits"]))
    assert losses(*make.RUN, "trainer.steps=1", "init_from=me/model@first", run_dir="tuned")


@pytest.mark.slow
def test_a_sweep_finds_its_finished_arms(expected, said, monkeypatch):  # noqa: F811
    keys = [*make.TINY, "data.path=shards", "trainer.steps=1", "seed=0,1", "run_dir=sweep"]
    monkeypatch.setattr(sys, "argv", ["mdlm", "-m", *keys])
    mdlm.train.main()
    assert "2 finished earlier" in said()


@pytest.mark.slow
def test_a_sweep_is_reported(expected):
    report.main(compose("report", ["sweep=sweep", "output=report"]))
    nelbos = [read_metrics(file.parent)[-1]["val/nelbo"] for file in Path("sweep").glob("*/metrics.jsonl")]
    (mean,) = re.findall(r"(\d\.\d+) ± ", Path("report/report.md").read_text(encoding="utf-8"))[:1]
    decimals = len(mean.partition(".")[2])
    assert decimals >= 2 and mean == f"{sum(nelbos) / 2:.{decimals}f}"


@pytest.mark.parametrize("curve", make.CURVES)
@pytest.mark.slow
def test_the_same_run_learns_the_same(expected, curve):
    assert losses(*make.curve_keys(curve), run_dir="new") == pytest.approx(
        expected["curves"][curve], rel=1e-4
    )


def test_an_adapter_finds_its_encoder_and_gives_its_logits():
    logits = mdlm.load(HERE / "v2-adapter" / "model").logits([[2, 9, 4, 3]])[0, 2, 5:9]
    torch.testing.assert_close(
        logits, torch.tensor(json.loads((HERE / "v2-adapter" / "logits.json").read_text()))
    )
