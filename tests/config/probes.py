"""The smallest real things that a key can change. Each takes overrides, and gives something to compare.

They run in the folder that `write_inputs` fills, and write to out/. None gives back the config itself.
"""

import contextlib
import copy
import functools
import io
import json
import re
import runpy
import shutil
import sys
from pathlib import Path
from threading import current_thread, main_thread
from unittest import mock

import numpy as np
import torch
import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from PIL import Image
from rich.console import Console
from safetensors.torch import load_file
from tokenizers import ByteLevelBPETokenizer

import mdlm
from mdlm import evaluate, export, prepare, report, sample
from mdlm.config.command import CONF, compose
from mdlm.config.instantiate import instantiate
from mdlm.core import console
from mdlm.diagnostics import Step
from mdlm.errors import UserError
from mdlm.models import Transformer
from mdlm.parallel import world
from mdlm.parallel.world import joined
from mdlm.tracking import read_metrics
from mdlm.training import dry_run, fit
from mdlm.training.build import build_trainer, choose_plan
from scripts import keys
from tests.images.toys import stripes, write_idx
from tests.reports.synthetic import write_run
from tests.sampling.toys import filled, network_of, opinionated, save
from tests.toys import TINY, spec_from

IMAGES = "data=mnist data.path=images trainer.seq_len=null"
_STEP = [word for word in TINY if not re.match(r"trainer\.(steps|log_every|eval_|prompts)", word)]
_OUT = Path("out")
_REFERRED_TO = ("masking", "time_sampling", "weighting")  # by the objective, so Hydra must set their keys


class Foreign(Transformer):
    """A class from outside mdlm."""


def highest(completion_ids):
    return [max(ids, default=0) for ids in completion_ids]


def lowest(completion_ids):
    return [min(ids, default=0) for ids in completion_ids]


def write_inputs():
    pairs = [{"prompt": f"{n}?", "chosen": "yes", "rejected": "no"} for n in range(30)]
    Path("pairs.jsonl").write_text("\n".join(map(json.dumps, pairs)))
    Path("mixed").mkdir()
    for name, letters in (("mixed/code.txt", "abc\n|"), ("mixed/web.txt", "uvwxyz |"), ("other.txt", "012|")):
        Path(name).write_text("".join(np.random.default_rng(0).choice(list(letters), 300)))
    shutil.copy("mixed/code.txt", "mixed_copy.txt")
    Path("dataset").mkdir()
    for name, original in ("a", "mixed/code.txt"), ("b", "mixed/web.txt"), ("c", "other.txt"):
        shutil.copy(original, f"dataset/{name}.txt")
    splits = [{"split": "train", "path": "a.txt"}, {"split": "extra", "path": "b.txt"}]
    configs = [
        {"config_name": "default", "data_files": splits},
        {"config_name": "second", "data_files": "c.txt"},
    ]
    Path("dataset/README.md").write_text(f"---\n{yaml.safe_dump({'configs': configs})}---\n")
    records = [{"text": f"one {n} " * 3, "body": f"two {n} " * 3} for n in range(30)]
    Path("records.jsonl").write_text("\n".join(map(json.dumps, records)))
    Path("chat.json").write_text(json.dumps([{"instruction": f"{n}?", "output": "a"} for n in range(30)]))
    (np.arange(400, dtype="u2") % 200).tofile("ids.bin")
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train(["mixed/web.txt"], 270, show_progress=False, special_tokens=["<|endoftext|>"])
    tokenizer.save("tokenizer.json")
    Path("prompts.txt").write_text("to be\n")
    Image.fromarray(np.zeros((3, 4), np.uint8)).save("dark.png")
    Image.fromarray(np.full((3, 4), 255, np.uint8)).save("light.png")
    write_idx(Path("images"), *stripes())
    write_idx(Path("other_images"), *stripes(30))
    save(Path("model"), context=8)
    save(Path("other_model"), context=64, model=opinionated(257, seed=1))
    save(Path("bare_model"), context=8, tokenizer=None, model=opinionated(257))
    stored = save(Path("foreign_model"), context=8) / "config.json"
    stored.write_text(stored.read_text().replace("mdlm.models.Transformer", f"{__name__}.Foreign"))
    for optimizer, final in (("adamw", 2.5), ("muon_adamw", 2)):
        write_run("sweep", final, optimizer=optimizer)
    write_run("other_sweep", 3)
    recorded([*IMAGES.split(), "run_dir=image_model"])
    recorded(["run_dir=text_model"])


def learned(words):
    """The weights after an early, a middle and the last step."""
    spec = _spec(words)
    with joined(spec.hardware) as world:
        trainer = build_trainer(spec, world, choose_plan(spec, world))
        stream = spec.stream
        for step in (1, 3, stream.steps):
            trainer.update(step, trainer.task.prepare(trainer.loader, step))
        assert trainer.metrics()["train/skipped_steps"] == 0
    return [weight.detach().numpy().tobytes() for weight in trainer.state.final_weights.values()]


def recorded(words):
    """What a whole run leaves, less its settings and its timings."""
    has_own_data = any(word.startswith(("data=", "data.path=")) for word in words)
    typed = (
        words if has_own_data else ["recipe=shakespeare", *words]
    )  # so that the bundled text is read as bytes
    with _working():
        fit.train(_config("train", [*TINY, "run_dir=out/run", *words]), typed)
    runs = [file.parent for file in _OUT.rglob("metrics.jsonl")]
    metrics = [item for run in runs for record in read_metrics(run) for item in record.items()]
    assert not any(value for name, value in metrics if name == "train/skipped_steps")
    shown = {file: file.read_bytes() for file in _OUT.rglob("step_*") if file.is_file()}
    return sorted(_OUT.rglob("*")), [item for item in metrics if not item[0].startswith("perf/")], shown


def final_dtype(words):
    recorded(words)
    mdlm.load("out/run")
    return {tensor.dtype for tensor in load_file("out/run/model/model.safetensors").values()}


def saving_threads(words):
    """Whether the training thread makes each save itself."""
    own = []
    with mock.patch(
        "mdlm.training.run_dir.RunDir.record_save", lambda *_: own.append(current_thread() is main_thread())
    ):
        recorded(words)
    return own


def deterministic(words):
    """Whether torch is held to deterministic kernels during a run."""
    with world.joined(_spec(words).hardware):
        is_held = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(False)
    return is_held


def planned(words):
    """What a dry run says."""
    with mock.patch("mdlm.training.summary.line") as line:
        hours(["hardware=a100x4", *words])
    return [call.args for call in line.call_args_list if call.args[0] != "time"]


def hours(words):
    spec = _spec(["dry_run=true", *words], [word for word in TINY if not word.startswith("hardware")])
    with without_peak_memory():
        return dry_run.show_plan(spec)


def without_peak_memory():
    """Simulating it is slow, and the tests of planning do."""
    return mock.patch.object(dry_run, "peak_memory", return_value=dry_run.Peak(0, 0))


def due(words):
    """The steps at which each diagnostic measures."""
    built = instantiate(_config("train", words)["diagnostics"], "diagnostics").values()
    return [[each.due(Step(step, [], False, False)) for step in range(1, 5)] for each in built]


def drawn(words):
    """The tokens that a sampler draws, and the network's work for them."""
    sampler = instantiate(_config("sample", ["sampler.stop_at_eos=false", *words])["sampler"], "sampler")
    with _working() as passes:
        canvases = filled(sampler, network_of(opinionated(), stop_ids=(0, 1, 2)), [[3, 4, *[None] * 12]] * 2)
    return [canvas.tokens.tolist() for canvas in canvases], passes


def swept(words):
    """The run that each value of a grid builds."""
    grid = words[0].partition("=")[2]
    values = yaml.safe_load((CONF / "grid" / f"{grid}.yaml").read_text())["hydra"]["sweeper"]["params"]
    return [_spec([f"{key}={value}"]) for key in values for value in str(values[key]).split(",")]


def _command(module, defaults):
    def written(words):
        """Its files, and the network's work for them."""
        name = module.__name__.rpartition(".")[2]
        with _working() as passes:
            module.main(_config(name, [*defaults.split(), *words]))
        return {file: file.read_bytes() for file in _OUT.rglob("*") if file.is_file()}, passes

    return written


sampled = _command(sample, "checkpoint=model output=out/a.jsonl")
evaluated = _command(evaluate, "checkpoint=model data.path=prompts.txt output=out/a.json")
exported = _command(export, "checkpoint=model output=out/a")
prepared = _command(prepare, "input=mixed output=out/a tokenizer=bytes")
reported = _command(report, "sweep=sweep output=out/a")


def benched(words):
    """The names of its files, and the network's work."""
    typed = {word.partition("=")[0]: word for word in [*_STEP, "hardware.compile=false", "timed=1", *words]}
    line = mock.patch.object(sys, "argv", ["bench", *typed.values()])
    with _working() as passes, line, mock.patch.object(console, "start_logging"):
        runpy.run_module("mdlm.bench", run_name="__main__")
    return sorted(_OUT.rglob("*")), passes


def watched(words):
    """Whether `sample` shows masks in a terminal."""
    screen = Console(file=io.StringIO(), force_terminal=True, _environ={"TERM": "xterm"})
    with mock.patch.object(console, "out", screen):
        sampled(words)
    return "░" in screen.file.getvalue()


def refusal(probe):
    def refused(words):
        with contextlib.suppress(UserError):
            probe(words)
            return False
        return True

    return refused


@contextlib.contextmanager
def _working():
    """Empties out/, and gives the shape of each input of a network. Plots are slow, and left out."""

    def note(module, inputs):
        if isinstance(module, torch.nn.Embedding):
            passes.append(inputs[0].shape)

    passes = []
    shutil.rmtree(_OUT, ignore_errors=True)
    with (
        torch.nn.modules.module.register_module_forward_pre_hook(note),
        mock.patch("mdlm.core.outputs.provenance", return_value={}),
        mock.patch("mdlm.reports.plots.figures", return_value=[]),
        mock.patch.object(sys, "stdin", io.StringIO("typed\n")),
    ):
        yield passes


def _spec(words, defaults=TINY):
    return spec_from(_config("train", [*defaults, *words]), [*defaults, *words])


def _config(command, words):
    """As `compose` gives it, where a later word replaces an earlier one. Hydra is slow, so it only chooses."""
    last = {word.partition("=")[0]: word for word in words}
    chosen = [key for key in last if key in keys.groups() or key.split(".")[0] in _REFERRED_TO]
    required = [f"{key.name}=x" for key in keys.command_keys(command) if key.default == "???"]
    config = copy.deepcopy(_composed(command, *sorted(last.pop(key) for key in chosen), *required))
    for key, word in last.items():
        *parents, name = key.split(".")
        node = functools.reduce(dict.__getitem__, parents, config)
        assert name in node, f"{key} is no key here"
        node[name] = copy.deepcopy(_value(word))
    return config


@functools.cache
def _composed(command, *words):
    return compose(command, words)


@functools.cache
def _value(word):
    return OverridesParser.create().parse_override(word).value()
