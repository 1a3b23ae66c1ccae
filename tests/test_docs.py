"""The README and the manual: links lead somewhere, commands are well formed, and the quick ones run as written."""

import logging
import re
import shlex
import sys

import pytest

from mdlm import __main__
from mdlm.config.command import compose
from mdlm.config.overrides import TRAIN_LITERAL_KEYS
from mdlm.core import console
from tests.toys import ROOT, train

pytestmark = pytest.mark.slow

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("experiments/*/README.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def commands(page):
    lines = "".join(blocks(page, "bash")).replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("mdlm ")]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere_and_commands_name_real_keys(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
    for name, *words in commands(page):
        if not any(
            re.match(r"-m$|grid=|\+diagnostics|--config-dir", word) for word in words
        ):  # these need more than conf/
            assert compose(name, words, (*TRAIN_LITERAL_KEYS, "prompt", "input", "baseline"))


def test_the_index_lists_every_page():
    index = (ROOT / "docs" / "README.md").read_text(encoding="utf-8")
    assert [page.name for page in ROOT.glob("docs/*.md") if f"({page.name})" not in index] == ["README.md"]


def test_the_quick_commands_run_as_written(tmp_path, tmp_path_factory, monkeypatch, capsys):
    modules = tmp_path_factory.getbasetemp() / "modules"
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(console, "start_logging", lambda **_: None)
    monkeypatch.setattr(logging.getLogger("mdlm"), "level", logging.WARNING)
    train("runs/demo", "trainer.seq_len=128", "trainer.eval_tokens=128", "trainer.steps=1")  # for the demo's
    readme, configuration = ROOT / "README.md", ROOT / "docs" / "configuration.md"
    quick = [w for w in commands(readme) + commands(configuration) if w[0] != "train" or "dry_run=true" in w]
    assert len(quick) == 4
    for words in quick:
        monkeypatch.setattr(sys, "argv", ["mdlm", *words])
        __main__.main()
    assert "ROMEO:" in capsys.readouterr().out
    assert (tmp_path / "release" / "model.safetensors").exists()
    exec(*blocks(readme, "python"), {})
    assert capsys.readouterr().out
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(modules))
    exec(*blocks(ROOT / "docs" / "export.md", "python"), {})
    assert "ROMEO:" in capsys.readouterr().out
