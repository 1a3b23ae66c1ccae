"""The README and the manual: links lead somewhere, commands are well formed, and those that can run here do."""

import json
import logging
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from mdlm import __main__
from mdlm.config.command import compose
from mdlm.config.overrides import TRAIN_LITERAL_KEYS, typed_values
from mdlm.core import console
from tests.toys import ROOT, train

pytestmark = pytest.mark.slow

PAGES = [
    *(ROOT / name for name in ("README.md", "CONTRIBUTING.md", "CHANGELOG.md", "benchmarks/README.md")),
    *sorted(ROOT.glob("docs/*.md")),
    *sorted(ROOT.glob("mdlm/**/README.md")),
    *sorted(ROOT.glob("experiments/*/README.md")),
]
# extending.md's and tracking.md's text is run by the tests of those features.
TASK_PAGES = [
    "README.md",
    *(
        f"docs/{name}.md"
        for name in (
            "configuration",
            "data",
            "chat",
            "post_training",
            "checkpoints",
            "sampling",
            "evaluation",
            "export",
        )
    ),
]
NEEDS_MORE = re.compile(
    r"hardware=[ah]100|adapt_laptop|openai-community/|HuggingFaceFW/|shards/|samples=|interactive="
)
SMALL_RUN = """trainer.steps=2 trainer.batch_size=4 trainer.eval_tokens=64 trainer.eval_draws=1 trainer.sample_length=4
    hardware=cpu hardware.precision=fp32"""
TEXT = (ROOT / "mdlm/assets/tinyshakespeare.txt").read_text()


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
        if str(page.relative_to(ROOT)) in TASK_PAGES and not NEEDS_MORE.search(" ".join(words)):
            continue  # it is run below
        if not any(
            re.match(r"-m$|grid=|\+diagnostics|--config-dir", word) for word in words
        ):  # these need more than conf/
            assert compose(name, words, (*TRAIN_LITERAL_KEYS, "prompt", "input", "baseline"))


def test_the_index_lists_every_page():
    index = (ROOT / "docs" / "README.md").read_text(encoding="utf-8")
    assert [page.name for page in ROOT.glob("docs/*.md") if f"({page.name})" not in index] == ["README.md"]


@pytest.fixture(scope="module")
def readers_folder(tmp_path_factory):
    """The files and the runs that the pages take their reader to have."""
    folder = tmp_path_factory.mktemp("reader")
    texts = ["book.txt", "held_out.txt", "corpus/github.txt", "corpus/plays.txt", "corpus/tmp/old.txt"]
    files = {name: TEXT[index * 3000 :][:3000] for index, name in enumerate(texts)}
    chats = [{"prompt": f"{n}?", "completion": "yes", "answer": "yes"} for n in range(20)]
    prompts = [{"prompt": f"{n}?", "answer": "yes"} for n in range(20)]
    for names, records in [("chat held_out", chats), ("prompts test", prompts)]:
        files |= {f"{name}.jsonl": "\n".join(map(json.dumps, records)) for name in names.split()}
    files["pairs.json"] = json.dumps([{"prompt": f"{n}?", "chosen": "a", "rejected": "b"} for n in range(20)])
    files["faq.csv"] = "asked,replied\n" + "".join(f"{n}?,yes\n" for n in range(20))
    files["prompts.txt"] = "To be\n"
    (folder / "corpus/tmp").mkdir(parents=True)
    for name, text in files.items():
        (folder / name).write_text(text)
    keys = [f"data.path={folder}/book.txt", "data.tokenizer=bpe", "trainer.seq_len=128", "trainer.steps=1"]
    train(folder / "base", *keys, "trainer.eval_tokens=128")
    return folder


def made_small(name, words):
    """Return the command at a tiny size. Where it sets a key itself, that stands, except for a long run."""
    typed = typed_values(words)
    if name == "puzzles":
        return [*words, "count=40"]
    if name != "train" or "dry_run" in typed:
        return words
    small = SMALL_RUN.split()
    if not typed.keys() & {"init_from", "resume_from"}:
        small += ["model.dim=16", "model.layers=1"]
    if typed.get("recipe") == "grpo":
        small += ["task.group_size=2"]
    if typed.get("recipe") in ("grpo", "distill"):
        small += ["task.length=4"]
    words = [word.replace("seed=0,1,2", "seed=0") for word in words if not word.startswith("trainer.tokens=")]
    return words + [word for word in small if word.partition("=")[0] not in typed]


@pytest.mark.parametrize("name", TASK_PAGES)
def test_a_pages_commands_and_snippets_run(name, readers_folder, tmp_path_factory, monkeypatch):
    page = ROOT / name
    monkeypatch.chdir(shutil.copytree(readers_folder, tmp_path_factory.mktemp("page") / "here"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delitem(sys.modules, "mine", raising=False)
    monkeypatch.setattr(console, "start_logging", lambda **_: None)
    monkeypatch.setattr(logging.getLogger("mdlm"), "level", logging.WARNING)
    modules = tmp_path_factory.getbasetemp() / "modules"
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(modules))
    snippets = blocks(page, "python")
    Path("mine.py").write_text("".join(text for text in snippets if text.startswith("def ")))

    runnable = [words for words in commands(page) if not NEEDS_MORE.search(" ".join(words))]
    assert runnable
    for command, *words in runnable:
        typed = typed_values(words)
        for folder in filter(None, map(typed.get, ("checkpoint", "init_from"))):
            if not Path(folder).exists():
                shutil.copytree("base", folder)
        if "run_dir" in typed and "init_from" in typed:  # two examples may use one name
            shutil.rmtree(typed["run_dir"], ignore_errors=True)
        monkeypatch.setattr(sys, "argv", ["mdlm", command, *made_small(command, words)])
        __main__.main()
        for key in typed.keys() & {"output", "run_dir"}:
            assert Path(typed[key]).exists()
    names = {}
    for text in snippets:
        exec(text, names)
    sys.modules.pop("mine", None)
