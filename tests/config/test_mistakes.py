"""Mistakes on a command line: one helpful line each, nothing left behind, and no wait for torch."""

import inspect
import json
import pkgutil
import re
import subprocess
import sys

import pytest

from mdlm.__main__ import COMMANDS
from mdlm.config.command import compose
from mdlm.config.instantiate import NO_KEYS
from mdlm.config.settings import check_settings
from mdlm.errors import UserError
from scripts import keys
from tests.toys import environment, spec_of

pytestmark = pytest.mark.slow

MISTAKES = {
    "trian": "trian is not a command. Did you mean train?",
    "train trainer.stpes=3": "Unknown key trainer.stpes. Did you mean trainer.steps?",
    "train +trainer.stpes=3": "Unknown key trainer.stpes. Did you mean trainer.steps?",
    "train +sead=3": "Did you mean seed?",
    "train lr=1e-3": "Did you mean optimizer.lr?",
    "train tracker.wandb.project=mine": "It comes with tracker=wandb.",
    "train --batch-size 3": "--batch-size is not a flag. Write trainer.batch_size=VALUE",
    "train seed=0,1": "For a sweep add -m",
    "train trainer.steps=many": "trainer.steps=many is not allowed: it must be a valid integer.",
    "train +optimizer.momentun=0.9": "Unknown key optimizer.momentun. Did you mean optimizer.momentum?",
    "train run_dir=file/run": "run_dir=file/run cannot be written: Not a directory.",
    "train -m seed=0,1 save.keep=0": "save.keep=0 is not allowed",
    "train -m masking=clipped,geometric masking.low=0.1": "write ++masking.low=",
    "train -m seed=0,1 run_dir=file/sweep": "run_dir=file/sweep cannot be written",
    "train +lr=1e-3": "Did you mean optimizer.lr?",
    "train save.dir=s3://me:secret@bucket": "save.dir=s3://... is an address.",
    "train run_dir=~nobody-here/run": "names no folder",
    "train -m seed=0,1 data.path=absent": "data.path=absent does not exist.",
    "train -m seed=0,1 init_from=absent": "init_from=absent does not exist.",
    "train -m hydra/launcher=submitit_slurm masking._target_=a.B +masking.api_key=s3cret": "looks like a secret",
    "sample temperature=0.5": "Did you mean sampler.temperature?",
    "sample temprature=0.5": "Did you mean sampler.temperature?",
    "sample threshold=0.5": "sampler=threshold has one of that name",
    "jobs --flavor x": "Write job.flavor=VALUE",
    "bench dry_run=true": "dry_run= has no effect",
    "evaluate checkpoint=a data.path=b data.val_fraction=0.5": "data.val_fraction= has no effect",
    "evaluate checkpoint=a data.path=b sampler/order=margin": "without samples=",
    "bench timed=0": "timed=0 is not allowed",
    "bench output=file/a.json": "output=file/a.json cannot be written: Not a directory.",
    "report sweep=.": "holds no run",
    "evaluate checkpoint=a data.path=b draws=0": "draws=0 is not allowed",
    "export checkpoint=a output=b dtype=half": "'bfloat16' or 'float16'",
    "prepare input=a output=b tokenizer=bytes shard_tokens=0": "shard_tokens=0 is not allowed",
    "jobs job.follow=maybe": "job.follow=maybe is not allowed",
    "dashboard entity=a dry_run=maybe": "dry_run=maybe is not allowed",
}
DEFAULTS = compose("train")
HELPS = [f"{name} --help" for name in COMMANDS]
# All in one process, whose start is most of the cost. An exit with a message is an exit with status 1.
DRIVER = """
import contextlib, io, json, sys
from mdlm.__main__ import main
from tests import quick_hydra

quick_hydra.install()
results = {}
for line in sys.argv[1:]:
    sys.argv, out, err, status = ["mdlm", *line.split()], io.StringIO(), io.StringIO(), 0
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            main()
        except SystemExit as ended:
            status = 1 if isinstance(ended.code, str) and err.write(ended.code) else ended.code
    results[line] = status, out.getvalue(), err.getvalue(), "torch" in sys.modules
print(json.dumps(results))
"""


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mistakes")
    (folder / "file").touch()
    line = [sys.executable, "-W", "ignore::RuntimeWarning:runpy", "-c", DRIVER, *HELPS, *MISTAKES]
    done = subprocess.run(line, cwd=folder, env=environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert [path.name for path in folder.iterdir()] == ["file"]
    return json.loads(done.stdout)


@pytest.mark.parametrize("line", HELPS)
def test_help_shows_examples_without_loading_torch(results, line):
    status, out, err, has_torch = results[line]
    assert (status, err, has_torch) == (0, "", False)
    assert f"  mdlm {line.split()[0]} " in out


@pytest.mark.parametrize("line", MISTAKES)
def test_a_mistake_gets_one_line_without_loading_torch(results, line):
    status, out, err, has_torch = results[line]
    assert (status, out, len(err.splitlines()), has_torch) == (1, "", 1, False)
    assert MISTAKES[line] in err


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("optimizer.betas=0.9", "it must be a list"),
        ("masking=polynomial masking.power=0", "^masking.power=0 is not allowed: it must be greater than 0."),
    ],
)
def test_a_value_that_a_class_cannot_take_is_refused_before_the_data_is_read(keys, message):
    with pytest.raises(UserError, match=message):
        spec_of("data.path=absent", *keys.split())


def test_every_argument_of_our_classes_can_be_added_with_a_plus():
    for file in keys.CONF.glob("*/*.yaml"):
        if target := re.search(r"^_target_: (\S+)", file.read_text(encoding="utf-8"), re.MULTILINE):
            group = file.parent.name
            config = DEFAULTS | {group: {"_target_": target[1]}}
            for name, parameter in inspect.signature(pkgutil.resolve_name(target[1])).parameters.items():
                if name not in NO_KEYS and parameter.kind is not parameter.VAR_KEYWORD:
                    check_settings(config, [f"+{group}.{name}=1"])


@pytest.mark.parametrize(
    "keys", ["init_from=banded +model.train_band=0", "masking._target_=mine.Sine +masking.up=2"]
)
def test_keys_of_an_inherited_model_or_of_a_users_class_are_left_for_later(keys):
    group, name = keys.partition("+")[2].partition("=")[0].split(".")
    assert name in compose("train", keys.split())[group]
