import csv
import re
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pytest
from markdown_it import MarkdownIt
from scipy import stats

from mdlm.errors import UserError
from mdlm.reports import compare, estimate, find_runs, latex, plots, tables, write_report
from mdlm.reports.tables import caveats
from tests.reports.synthetic import DIVERGED, in_memory, records_of, write_run
from tests.toys import environment


def rows_of(text):
    return list(csv.DictReader(text.splitlines(keepends=True)))


def test_the_interval_is_students():
    assert estimate([1, 2, 3]).margin == pytest.approx(4.303 / 3**0.5, rel=1e-3)  # from a printed table
    assert (estimate([2.0]).margin, estimate([])) == (None, None)


@pytest.mark.slow
@pytest.mark.parametrize("effect", [0, -0.02])
def test_intervals_hold_a_known_effect_95_times_in_100(effect):
    """A seed moves both arms by five times the effect, so only a paired difference can find it."""
    rng, held, found = np.random.default_rng(0), [], []
    for _ in range(1000):
        luck = 2 + rng.normal(0, 0.1, 3)
        finals = {"linear": luck + rng.normal(0, 0.002, 3), "cosine": luck + effect + rng.normal(0, 0.002, 3)}
        runs = [in_memory(name, seed, final) for name in finals for seed, final in enumerate(finals[name])]
        comparison = compare(runs, baseline="masking=linear")
        arm = comparison.rows[1].arm
        mean, gap = arm.result, comparison.difference(arm)
        held.append([abs(mean.mean - 2 - effect) <= mean.margin, abs(gap.mean - effect) <= gap.margin])
        found.append(comparison.verdict(arm))
    assert np.mean(held, axis=0) == pytest.approx([0.95, 0.95], abs=0.02)
    assert found.count("better" if effect else "within noise") > 930
    expected = stats.ttest_rel(finals["cosine"], finals["linear"]).confidence_interval()
    assert (gap.mean - gap.margin, gap.mean + gap.margin) == pytest.approx(tuple(expected))


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """Two optimisers by learning rate, and then one of Muon's settings at a time."""
    root = tmp_path_factory.mktemp("study")
    for seed, luck in enumerate([0.0, 0.1, -0.1]):
        noise = 0.001 * (seed - 1)
        for lr, muon, adamw in [(0.001, 2.2, 2.5), (0.002, 2.0, 2.4), (0.004, 1.5, 2.3)]:
            write_run(root, muon + luck, seed, lr=lr, records=DIVERGED if (lr, seed) == (0.004, 1) else None)
            write_run(root, adamw + luck + noise, seed, "adamw", lr=lr)
        write_run(root, 2 + luck + 5 * noise, seed, lr=0.002, ns_steps=3)
        write_run(root, 1.9 + luck + noise, seed, lr=0.002, momentum=0.9)
        write_run(root, 0, seed, lr=0.002, momentum=0.8, records=records_of(1.8 + luck, 50 if seed else 100))
    return root


@pytest.mark.slow
def test_the_command_reports_a_study_without_torch(study, tmp_path):
    line = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "mdlm.report",
        f"sweep={study}",
        "output=out, 1",
        "target=2.35",
    ]
    done = subprocess.run(line, cwd=tmp_path, env=environment(), capture_output=True, text=True, check=True)
    assert not re.search(r"\| +torch$", done.stderr, re.MULTILINE)
    output = tmp_path / "out, 1"
    rows = {
        row["arm"]: row for row in rows_of((output / "results.csv").read_text()) if row["compared"] == "True"
    }
    assert {name: (row["optimizer.lr"], row["verdict"]) for name, row in rows.items()} == {
        "optimizer=muon_adamw": ("0.002", "baseline"),  # not 0.004, at which only the lucky seeds finished
        "optimizer=adamw": ("0.004", "worse"),
        "optimizer.ns_steps=3": ("0.002", "within noise"),
        "optimizer.momentum=0.9": ("0.002", "better"),
        "optimizer.momentum=0.8": ("0.002", "one seed: cannot tell"),
    }
    adamw = rows["optimizer=adamw"]
    assert float(adamw["difference_high"]) == pytest.approx(0.3 + 4.303 * 0.001 / 3**0.5, abs=1e-6)
    assert (adamw["seeds_at_target"], adamw["tokens_to_target"]) == ("2", "")
    assert float(rows["optimizer=muon_adamw"]["tokens_to_target"]) == pytest.approx(6500)
    assert float(rows["optimizer.momentum=0.8"]["mean"]) == pytest.approx(1.8)
    for said in (done.stdout, (output / "report.md").read_text()):
        assert re.findall(r"best (\S+), (\S+), lies at the edge of the grid. A (\w+)", said) == [
            ("optimizer.lr", "0.004", "higher"),
            ("optimizer.momentum", "0.8", "lower"),
        ]
        assert "optimizer.lr=0.004 lacks seed 1 (diverged)" in said
        assert "lacks seed 1 (unfinished), seed 2 (unfinished)" in said
    assert len(rows_of((output / "runs.csv").read_text())) == 27
    figures = ["curves", "curves_by_time", "curves_difference", "difference", "final", "learning_rate"]
    for suffix, start in {"png": b"\x89PNG", "pdf": b"%PDF", "svg": b"<?xml"}.items():
        files = sorted(output.glob(f"*.{suffix}"))
        assert sorted(file.stem for file in files) == figures
        assert all(file.read_bytes().startswith(start) for file in files)
    assert b"/Type3" not in (output / "curves.pdf").read_bytes()
    assert r"optimizer=muon\_adamw & 0.002 & 3 & " in (output / "table.tex").read_text()


def test_seeds_are_drawn_where_an_interval_would_swamp_the_plot():
    for finals, bands, lines in [((2.0, 2.01, 2.02), 2, 2), ((2.0, 2.5, 3.0), 0, 8)]:
        runs = [
            in_memory(name, seed, final) for name in ("linear", "cosine") for seed, final in enumerate(finals)
        ]
        (axes,) = dict(plots.figures(compare(runs)))["curves"].axes
        assert (len(axes.collections), len(axes.lines) - 1) == (bands, lines)  # one line is the target


def test_latex_gets_text_as_text_and_numbers_as_numbers():
    table = latex.tabular([["arm", "gap"], [r"[a_b] 5% & \input{x}", "-0.30 ± 0.01"]]).splitlines()
    assert table[1] == r"\begin{tabular}{lr}"
    assert table[5] == r"{[}a\_b] 5\% \& \textbackslash{}input\{x\} & $-$0.30 $\pm$ 0.01 \\"


def test_the_plots_show_the_figures(study):
    comparison = compare(find_runs(study), baseline="optimizer=adamw")
    axes = {name: figure.axes[0] for name, figure in plots.figures(comparison)}
    assert axes["curves"].lines[0].get_xydata()[-1] == pytest.approx([10_000, 2.3])
    assert axes["curves"].get_ylabel() == "validation NELBO (nats per token)"
    assert axes["curves_by_time"].lines[0].get_xydata()[0] == pytest.approx([5, 3.05])
    assert axes["curves_difference"].lines[2].get_ydata() == pytest.approx([-0.4] * 4)
    rates = plots.learning_rate(comparison).axes[0].lines[0]
    assert rates.get_xydata() == pytest.approx(np.array([[0.001, 2.5], [0.002, 2.4], [0.004, 2.3]]))


def test_the_user_chooses_the_baseline_and_the_metric(study):
    runs = find_runs(study)
    assert compare(runs, baseline="optimizer.momentum=0.90,optimizer.ns_steps=5").baseline.name.endswith(
        "=0.9"
    )
    highest = compare(runs, maximize=True, baseline="optimizer=muon_adamw")
    assert (highest.rows[1].arm.result.mean, highest.verdict(highest.rows[1].arm)) == (
        pytest.approx(2.5),
        "better",
    )
    assert compare(runs, metric="perf/tokens_per_s").baseline.arm.result.mean == 500
    with pytest.raises(UserError, match=r"fits no arms(.|\n)*optimizer=adamw"):
        compare(runs, baseline="optimizer=sgd")
    with pytest.raises(UserError, match="fits 3 arms"):
        compare(runs, baseline="optimizer.ns_steps=5")
    with pytest.raises(UserError, match="Did you mean val/nelbo"):
        compare(runs, metric="val/elbo")


def test_a_lucky_seed_does_not_choose_the_learning_rate(tmp_path):
    for optimizer in ("adamw", "muon_adamw"):
        write_run(tmp_path, 1.1, 0, optimizer, lr=0.1)
        for seed in range(3):
            write_run(tmp_path, 1 + seed, seed, optimizer, lr=0.2)
    assert [row.arm.settings["optimizer.lr"] for row in compare(find_runs(tmp_path)).rows] == ["0.2", "0.2"]


def test_an_untyped_change_is_a_factor_and_a_repeat_is_not_a_seed(tmp_path):
    for seed, dim, processes in [(0, 16, 1), (0, 16, 1), (1, 16, 2), (0, 32, 1)]:
        write_run(tmp_path, 2, seed, untyped={"model": {"dim": dim}, "hardware": {"processes": processes}})
    comparison = compare(find_runs(tmp_path))
    assert {row.name: len(row.arm.finals) for row in comparison.rows} == {
        "model.dim=16": 2,
        "model.dim=32": 1,
    }
    assert sum("repeats another run" in caveat for caveat in caveats(comparison)) == 1


@pytest.mark.slow
def test_users_text_stays_text_and_their_files_stay_theirs(tmp_path, monkeypatch):
    odd = "=1+1 | *a* _b_ <i>[c](d) $\\e$ `f` &amp; 日本"
    for text in (odd, "plain"):
        write_run(tmp_path, 2, scaling=text)
    comparison = compare(find_runs(tmp_path))
    page = MarkdownIt().enable("table").render(tables.markdown(comparison, []))
    assert ElementTree.fromstring(f"<p>{page}</p>").find(".//td").text == f"optimizer.scaling={odd}"
    assert rows_of(tables.results_csv(comparison))[0]["optimizer.scaling"] == f"'{odd}"
    assert any("One seed gives no interval" in caveat for caveat in caveats(comparison))

    output = tmp_path / "report"
    output.mkdir()
    (output / "results.csv").write_text("mine")
    with pytest.raises(UserError, match="not an earlier result"):
        write_report(comparison, output)
    assert [(file.name, file.read_text()) for file in output.iterdir()] == [("results.csv", "mine")]
    (output / "results.csv").unlink()
    files = write_report(comparison, output)
    (output / "learning_rate.pdf").write_text("mine")
    with pytest.raises(UserError, match=r"learning_rate\.pdf is not an earlier result"):
        write_report(comparison, output)
    (output / "learning_rate.pdf").unlink()
    monkeypatch.setattr(plots, "figures", lambda _: [])
    assert sorted(write_report(comparison, output)) == sorted(output.iterdir()) != sorted(files)


def test_a_damaged_or_empty_folder_gets_a_message(tmp_path):
    with pytest.raises(UserError, match="holds no run"):
        find_runs(tmp_path)
    metrics = write_run(tmp_path, 2) / "metrics.jsonl"
    whole = metrics.read_text()
    metrics.write_text(whole[:-20])
    with pytest.raises(UserError, match=r"has finished \(unfinished\)"):
        compare(find_runs(tmp_path))
    metrics.write_text("{\n" + whole)
    with pytest.raises(UserError, match=r"metrics\.jsonl cannot be read: line 1"):
        find_runs(tmp_path)
