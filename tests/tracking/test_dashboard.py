import json
import re

import pytest

from mdlm import dashboard
from mdlm.config.command import compose
from mdlm.errors import UserError
from mdlm.tracking import read_metrics
from tests.post_training.test_runs import SECTIONS  # whose runs show that these are logged
from tests.toys import config_of, train

pytestmark = pytest.mark.slow


def create(*overrides):
    dashboard.main(compose("dashboard", overrides))


def test_the_saved_dashboard_names_only_what_a_run_logs(service, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "0123456789" * 4)
    create("entity=team", "project=study", "name=Muon")
    (view,) = (
        request["variables"] for _, request in service.requests if "upsertView" in request.get("query", "")
    )
    view = view.get("input", view)
    assert (view["entityName"], view["projectName"], view["displayName"]) == ("team", "study", "Muon")
    sections = json.loads(view["spec"])["section"]["panelBankConfig"]["sections"]
    sections = [section for section in sections if section["name"] not in SECTIONS.values()]
    panels = [panel["config"] for section in sections for panel in section["panels"]]

    train(tmp_path, "diagnostics=[layers,reconstruction]", "trainer.prompts=[to]", "trainer.sample_length=2")
    logged = set(read_metrics(tmp_path)[-1])
    for group, value in config_of().items():
        logged |= {f"{group}.{key}" for key in value} if isinstance(value, dict) else {group}
    named = [panel[axis] for panel in panels for axis in ("xAxis", "yAxis") if axis in panel]
    named += [metric for panel in panels for metric in panel.get("metrics", [])]
    named += [column["accessor"] for panel in panels for column in panel.get("columns", [])]
    named = {re.sub(r"^(summary|config):|\.value", "", name) for name in named}
    assert {"val/nelbo", "perf/mfu", "optimizer.lr"} <= named <= logged
    patterns = [panel["metricRegex"] for panel in panels if panel.get("useMetricRegex")]
    assert len(patterns) == 8
    assert all(any(re.search(pattern, name) for name in logged) for pattern in patterns)
    tables = re.findall(r'"val": "(\w+)"', json.dumps([panel for panel in panels if "panel2Config" in panel]))
    assert tables == ["samples", "reconstruction", "completions"]
    assert (tmp_path / "diagnostics" / "step_00000006_reconstruction.txt").exists()


def test_what_keeps_a_dashboard_from_being_saved_is_named(service, monkeypatch):
    with pytest.raises(UserError, match="entity= is required"):
        create()
    create("entity=team", "dry_run=true")
    with pytest.raises(UserError, match="wandb login"):
        create("entity=team")
    assert not service.requests
    monkeypatch.setenv("WANDB_API_KEY", "0123456789" * 4)
    service.status = 401
    with pytest.raises(UserError, match=r"did not save the dashboard.*team/mdlm"):
        create("entity=team")
