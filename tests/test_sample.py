import io
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image
from rich.console import Console

import mdlm
from mdlm import sample
from mdlm.config.command import compose
from mdlm.core import console
from mdlm.diffusion import Blocks
from mdlm.errors import UserError
from mdlm.sampling import Sampler
from tests.sampling.toys import save, word_tokenizer
from tests.toys import environment


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save(tmp_path_factory.mktemp("run") / "model", context=64)


@pytest.fixture
def run(model, tmp_path):
    def run(*overrides):
        output = tmp_path / "out" / "samples.jsonl"
        defaults = [f"checkpoint={model.parent}", f"output={output}", "sampler.stop_at_eos=false"]
        sample.main(compose("sample", [*defaults, *overrides], sample.LITERAL))
        return [json.loads(line) for line in output.read_text().splitlines()]

    return run


@pytest.fixture
def filled(monkeypatch):
    """The canvases that the sampler is given."""
    canvases, fill = [], Sampler.fill
    monkeypatch.setattr(Sampler, "fill", lambda *args: canvases.extend(args[2]) or fill(*args))
    return canvases


def test_the_command_takes_a_prompt_as_typed_and_agrees_with_python(model, tmp_path):
    prompt = "a, 'b' \"c\" [bold]{d}=${seed} \\ naïve 日本\n\\"
    command = [f"checkpoint={model}", f"prompt={prompt}", "length=8", "seed=3", "output=out.jsonl"]
    done = subprocess.run([sys.executable, "-m", "mdlm.sample", *command], cwd=tmp_path, capture_output=True)
    assert done.returncode == 0, done.stderr
    (record,) = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert (record["prompt"], record["text"]) == (prompt, mdlm.load(model).generate(prompt, 8, seed=3))
    assert done.stdout.decode().startswith(prompt)
    assert [path.name for path in tmp_path.iterdir()] == ["out.jsonl"]


@pytest.mark.parametrize("command", ["sample", "evaluate", "harness"])
def test_help_shows_examples_without_waiting_for_torch(command):
    arguments = [sys.executable, "-X", "importtime", "-m", f"mdlm.{command}", "--help"]
    done = subprocess.run(arguments, capture_output=True, text=True, check=True)
    assert "checkpoint=runs/demo" in done.stdout
    assert " torch" not in done.stderr


def test_a_record_alone_repeats_its_sample(run, tmp_path):
    (record,) = run(
        "prompt=${x}", "sampler=remdm", "sampler.top_p=0.9", "precision=bf16", "seed=9", "length=9"
    )
    assert (record["model_step"], record["settings"]["device"]) == (7, "cpu")
    sample.main({**record["settings"], "output": str(tmp_path / "again.jsonl")})
    assert json.loads((tmp_path / "again.jsonl").read_text())["text"] == record["text"]


def test_prompts_from_a_file_give_the_same_samples_at_any_batch_size(run, tmp_path):
    (tmp_path / "prompts.txt").write_text("a\nmuch longer\n")
    results = [run(f"prompt_file={tmp_path}/prompts.txt", "count=2", f"batch_size={size}") for size in (1, 3)]
    assert [(r["prompt"], r["tokens"]) for r in results[0]] == [("a", 63)] * 2 + [("much longer", 53)] * 2
    assert [r["text"] for r in results[0]] == [r["text"] for r in results[1]]
    assert len({r["text"] for r in results[0]}) == 4


def test_gaps_are_filled_and_the_text_around_them_is_kept(run, filled):
    (record,) = run("prompt=To <m><m> or not<m>", "gap=<m>")
    assert "".join(".#"[given] for given in filled[0].given.tolist()) == "###..#######."
    assert record["text"].startswith("To ")
    assert " or not" in record["text"]
    assert record["tokens"] == 3


def test_a_generated_word_brings_its_own_space_and_a_prompt_follows_the_start_token(run, filled, tmp_path):
    tokenizer = word_tokenizer("the green boat")
    folder = save(tmp_path / "words", tokenizer=tokenizer)
    the, boat = tokenizer.encode("the"), tokenizer.encode(" boat")
    (record,) = run(f"checkpoint={folder}", "prompt=the _ boat", "gap=_")
    run(f"checkpoint={folder}", "prompt=the ", "length=2")
    assert [canvas.tokens[canvas.given].tolist() for canvas in filled] == [[0, *the, *boat], [0, *the]]
    assert record["text"] == f"the{tokenizer.decode(filled[0].tokens[2:3])} boat"


def test_an_interactive_chat_keeps_the_conversation(run, filled, monkeypatch, model):
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hi\n\nMore\n"))
    first, second = run("chat=true", "system=S", "interactive=true", "length=3", "truncate=true")
    turns = [("system", "S"), ("user", "Hi"), ("assistant", first["text"]), ("user", "More")]
    expected = mdlm.load(model).tokenizer.chat_prompt(
        [{"role": role, "content": text} for role, text in turns]
    )
    assert (filled[1].tokens[:-3].tolist(), second["prompt"], second["index"]) == (expected, "More", 1)


def test_a_bad_line_does_not_end_an_interactive_run(run, monkeypatch, capsys):
    monkeypatch.setattr(sys, "stdin", io.StringIO("no gap\na_b\n"))
    assert [record["prompt"] for record in run("interactive=true", "gap=_")] == ["a_b"]
    assert "has no '_' to fill" in capsys.readouterr().err


def test_a_terminal_shows_masks_and_takes_no_orders_from_the_text(run, monkeypatch):
    screen = io.StringIO()
    monkeypatch.setattr(console, "out", Console(file=screen, force_terminal=True, _environ={"TERM": "xterm"}))
    run("prompt=\x1b]0;title\x07[red]", "length=8")
    assert "░" in screen.getvalue()
    assert "\\x1b]0;title\\x07[red]" in screen.getvalue()
    assert "\x1b]" not in screen.getvalue()


def test_the_gif_has_a_frame_for_each_step(run, tmp_path):
    run(f"gif={tmp_path}/a.gif", "length=12", "sampler=confidence", "sampler.pace.steps=4")
    with Image.open(tmp_path / "a.gif") as gif:
        assert gif.n_frames == 1 + 4 + 1


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["prompt=a", "interactive=true"], "both say where"),
        (["system=a"], "Add chat=true"),
        (["chat=true"], "needs a prompt"),
        (["prompt=" + "a" * 65], "truncate=true"),
        (["gap=_", "prompt=a_", "length=auto"], "does not apply"),
        (["length=0"], "length=0"),
        (["count=many"], "count=many"),
        (["device=abacus"], "device=abacus"),
        (["device=meta"], "device=meta cannot be used"),
        (["zoom=2"], "zoom= does not apply"),
        (["prompt=caf\udce9"], "not valid Unicode"),
        (["output={tmp}"], "is a folder"),
        (["output={model}/config.json/x"], "cannot be written"),
        (["output={model}/config.json"], "not an earlier result"),
        (["gif={model}/model.safetensors"], "not an earlier result"),
        (["prompt_file="], "prompt_file= is empty"),
        (["checkpoint={model}s"], "Did you mean .*model"),
        (["checkpoint=~nobody_here/run"], "cannot be read"),
        (["length=9999999999"], "from 0 to"),
    ],
)
def test_mistakes_are_refused_before_any_work(run, filled, model, tmp_path, overrides, message):
    with pytest.raises(UserError, match=message):
        run(*(override.format(tmp=tmp_path, model=model) for override in overrides))
    assert not filled


def test_wrong_paths_and_values_are_refused_without_torch(model, tmp_path):
    (tmp_path / "file").write_text("text")
    script = f"""
import runpy, sys
sys.modules["torch"] = None
for line in [
    "sample checkpoint=missing",
    "sample checkpoint={model} count=0",
    "sample checkpoint={model} prompt_file=missing",
    "sample checkpoint={model} output=file/x",
    "evaluate checkpoint=missing data.path=file",
    "evaluate checkpoint={model} data.path=missing",
    "export checkpoint=missing output=new",
    "export checkpoint={model} output=file/x",
    "harness --tasks a --model_args checkpoint=missing",
    "harness --model mdlm --tasks a --output_path file/x",
    "harness --model mdlm",
]:
    sys.argv = line.split()
    try:
        runpy.run_module("mdlm." + sys.argv[0], run_name="__main__")
    except SystemExit as exit:
        assert exit.code == 1, line
"""
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env=environment(), capture_output=True
    )
    assert [line[:6] for line in done.stderr.splitlines()] == [b"error:"] * 11, done.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="this system has no device that is always full")
@pytest.mark.parametrize("key", ["output", "gif"])
def test_a_full_disk_gets_a_message(run, key):
    with pytest.raises(UserError, match=f"{key}=/dev/full cannot be written: No space"):
        run(f"{key}=/dev/full", "length=2")


def test_a_model_without_a_tokenizer_fills_gaps_between_ids(run, tmp_path):
    (record,) = run(f"checkpoint={save(tmp_path / 'bare', tokenizer=None)}", "prompt=1 _ _ 2", "gap=_")
    assert re.fullmatch(r"1 \d+ \d+ 2", record["text"])


def test_a_refused_command_keeps_the_earlier_output(run, tmp_path):
    earlier = run("length=4")
    with pytest.raises(UserError, match="cannot fill a gap"):
        run(f"checkpoint={save(tmp_path / 'block', Blocks(4))}", "prompt=a_b", "gap=_")
    assert [json.loads((tmp_path / "out" / "samples.jsonl").read_text())] == earlier
