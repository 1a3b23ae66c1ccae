import io
import json
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from rich.console import Console

import mdlm
from mdlm import sample
from mdlm.core import console
from mdlm.diffusion import Blocks
from mdlm.errors import UserError
from mdlm.sampling import Sampler
from tests.sampling.toys import config_of, save, word_tokenizer
from tests.toys import environment


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save(tmp_path_factory.mktemp("run") / "model", context=64)


@pytest.fixture
def run(model, tmp_path):
    def run(*overrides, **keys):
        output = tmp_path / "out" / "samples.jsonl"
        defaults = {"checkpoint": str(model.parent), "output": str(output)}
        sample.main(config_of("sample", "sampler.stop_at_eos=false", *overrides, **defaults | keys))
        return [json.loads(line) for line in output.read_text().splitlines()]

    return run


@pytest.fixture
def filled(monkeypatch):
    """The canvases that the sampler is given."""
    canvases, fill = [], Sampler.fill
    monkeypatch.setattr(Sampler, "fill", lambda *args: canvases.extend(args[2]) or fill(*args))
    return canvases


def test_the_command_takes_a_prompt_as_typed_and_agrees_with_python(model, tmp_path, monkeypatch, capsys):
    prompt = "a, 'b' \"c\" [bold]{d}=${seed} \\ naïve 日本\n\\"
    keys = [f"checkpoint={model}", f"prompt={prompt}", "length=8", "seed=3", "sampler.temperature=0.5"]
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["sample", *keys, "output=out.jsonl"])
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(console, "start_logging", lambda: None)
    runpy.run_path(sample.__file__, run_name="__main__")
    (record,) = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    expected = mdlm.load(model).generate(prompt, length=8, seed=3, temperature=0.5)
    assert (record["prompt"], record["text"]) == (prompt, expected)
    assert capsys.readouterr().out.startswith(prompt)
    assert [path.name for path in tmp_path.iterdir()] == ["out.jsonl"]


def test_a_record_alone_repeats_its_sample(run, tmp_path):
    (record,) = run("sampler=remdm", "sampler.top_p=0.9", prompt="${x}", precision="bf16", seed=9, length=9)
    assert (record["model_step"], record["settings"]["device"]) == (7, "cpu")
    sample.main({**record["settings"], "output": str(tmp_path / "again.jsonl")})
    assert json.loads((tmp_path / "again.jsonl").read_text())["text"] == record["text"]


@pytest.mark.slow
def test_prompts_from_a_file_give_the_same_samples_at_any_batch_size(run, tmp_path):
    (tmp_path / "prompts.txt").write_text("a\nmuch longer\n")
    results = [run(prompt_file=f"{tmp_path}/prompts.txt", count=2, batch_size=size) for size in (1, 3)]
    assert [(r["prompt"], r["tokens"]) for r in results[0]] == [("a", 63)] * 2 + [("much longer", 53)] * 2
    assert [r["text"] for r in results[0]] == [r["text"] for r in results[1]]
    assert len({r["text"] for r in results[0]}) == 4


def test_gaps_are_filled_and_the_text_around_them_is_kept(run, filled):
    (record,) = run(prompt="To <m><m> or not<m>", gap="<m>")
    assert "".join(".#"[given] for given in filled[0].given.tolist()) == "###..#######."
    assert record["text"].startswith("To ")
    assert " or not" in record["text"]
    assert record["tokens"] == 3


def test_a_generated_word_brings_its_own_space_and_a_prompt_follows_the_start_token(run, filled, tmp_path):
    tokenizer = word_tokenizer("the green boat")
    folder = save(tmp_path / "words", tokenizer=tokenizer)
    the, boat = tokenizer.encode("the"), tokenizer.encode(" boat")
    (record,) = run(checkpoint=str(folder), prompt="the _ boat", gap="_")
    run(checkpoint=str(folder), prompt="the ", length=2)
    assert [canvas.tokens[canvas.given].tolist() for canvas in filled] == [[0, *the, *boat], [0, *the]]
    assert record["text"] == f"the{tokenizer.decode(filled[0].tokens[2:3])} boat"


@pytest.mark.slow
def test_an_interactive_chat_keeps_the_conversation(run, filled, monkeypatch, model):
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hi\n\nMore\n"))
    first, second = run(chat=True, system="S", interactive=True, length=3, truncate=True)
    turns = [("system", "S"), ("user", "Hi"), ("assistant", first["text"]), ("user", "More")]
    expected = mdlm.load(model).tokenizer.chat_prompt(
        [{"role": role, "content": text} for role, text in turns]
    )
    assert (filled[1].tokens[:-3].tolist(), second["prompt"], second["index"]) == (expected, "More", 1)


def test_a_bad_line_does_not_end_an_interactive_run(run, monkeypatch, capsys):
    monkeypatch.setattr(sys, "stdin", io.StringIO("no gap\na_b\n"))
    assert [record["prompt"] for record in run(interactive=True, gap="_")] == ["a_b"]
    assert "has no '_' to fill" in capsys.readouterr().err


def test_a_terminal_shows_masks_and_takes_no_orders_from_the_text(run, monkeypatch):
    screen = io.StringIO()
    monkeypatch.setattr(console, "out", Console(file=screen, force_terminal=True, _environ={"TERM": "xterm"}))
    run(prompt="\x1b]0;title\x07[red]", length=8)
    assert "░" in screen.getvalue()
    assert "\\x1b]0;title\\x07[red]" in screen.getvalue()
    assert "\x1b]" not in screen.getvalue()


@pytest.mark.slow
def test_the_gif_has_a_frame_for_each_step(run, tmp_path):
    run("sampler=confidence", "sampler.pace.steps=4", gif=f"{tmp_path}/a.gif", length=12)
    with Image.open(tmp_path / "a.gif") as gif:
        assert gif.n_frames == 1 + 4 + 1
        has_new_tokens = []
        for number in range(gif.n_frames):
            gif.seek(number)
            pixels = np.asarray(gif.convert("RGB")).astype(int)
            has_new_tokens.append((pixels[..., 0] - pixels[..., 2] > 100).any())  # they are yellow
    assert has_new_tokens == [False, True, True, True, True, False]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"prompt": "a", "interactive": True}, "both say where"),
        ({"system": "a"}, "Add chat=true"),
        ({"chat": True}, "needs a prompt"),
        ({"prompt": "a" * 65}, "truncate=true"),
        ({"gap": "_", "prompt": "a_", "length": "auto"}, "does not apply"),
        ({"length": 0}, "length=0"),
        ({"count": "many"}, "count=many"),
        ({"device": "abacus"}, "device=abacus"),
        ({"device": "meta"}, "device=meta cannot be used"),
        ({"zoom": 2}, "zoom= does not apply"),
        ({"prompt": "caf\udce9"}, "not valid Unicode"),
        ({"output": "."}, "is a folder"),
        ({"output": "model/config.json/x"}, "cannot be written"),
        ({"output": "model/config.json"}, "not an earlier result"),
        ({"gif": "model/model.safetensors"}, "not an earlier result"),
        ({"output": "a", "gif": "./a"}, "output=a is also gif="),
        ({"prompt_file": ""}, "prompt_file= is empty"),
        ({"checkpoint": "./models"}, "Did you mean .*model"),
        ({"checkpoint": "~nobody_here/run"}, "cannot be read"),
        ({"length": 9999999999}, "from 0 to"),
    ],
)
def test_mistakes_are_refused_before_any_work(run, filled, model, monkeypatch, keys, message):
    monkeypatch.chdir(model.parent)
    with pytest.raises(UserError, match=message):
        run(**keys)
    assert not filled


@pytest.mark.slow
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
    "harness --help",
]:
    sys.argv = line.split()
    try:
        runpy.run_module("mdlm." + sys.argv[0], run_name="__main__")
    except SystemExit as exit:
        assert exit.code == (None if "--help" in line else 1), line
"""
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env=environment(), capture_output=True
    )
    assert [line[:6] for line in done.stderr.splitlines()] == [b"error:"] * 11, done.stderr
    assert b"checkpoint=runs/demo" in done.stdout
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="this system has no device that is always full")
@pytest.mark.parametrize("key", ["output", "gif"])
def test_a_full_disk_gets_a_message(run, key):
    with pytest.raises(UserError, match=f"{key}=/dev/full cannot be written: No space"):
        run(length=2, **{key: "/dev/full"})


def test_a_model_without_a_tokenizer_fills_gaps_between_ids(run, tmp_path):
    (record,) = run(checkpoint=str(save(tmp_path / "bare", tokenizer=None)), prompt="1 _ _ 2", gap="_")
    assert re.fullmatch(r"1 \d+ \d+ 2", record["text"])


def test_a_refused_command_keeps_the_earlier_output(run, tmp_path):
    earlier = run(length=4)
    with pytest.raises(UserError, match="cannot fill a gap"):
        run(checkpoint=str(save(tmp_path / "block", Blocks(4))), prompt="a_b", gap="_")
    assert [json.loads((tmp_path / "out" / "samples.jsonl").read_text())] == earlier
