import functools
import re

import pytest
import yaml

from mdlm.config import command
from mdlm.errors import UserError
from mdlm.tracking import read_metrics
from mdlm.training.run_dir import RunDir
from scripts.keys import options
from tests.parallel import forks
from tests.toys import command_line, config_of, full_size_spec, spec_of, train, weights_of

pytestmark = pytest.mark.slow

LEARNING_GROUPS = [
    "optimizer",
    "lr_schedule",
    "objective",
    "masking",
    "time_sampling",
    "weighting",
    "curriculum",
]


@pytest.mark.parametrize(("size", "millions"), [("tiny", 0.33), ("small", 19), ("base", 85), ("large", 308)])
def test_model_sizes(size, millions):
    model = full_size_spec(f"model={size}").meta_model
    assert sum(p.numel() for p in model.layers.parameters()) / 1e6 == pytest.approx(millions, rel=0.02)


@pytest.mark.parametrize("preset", options("hardware"))
def test_every_hardware_preset_builds(preset):
    count = re.search(r"(?:x|cpu)(\d+)$", preset.removeprefix("rtx"))
    hardware = spec_of(f"hardware={preset}", "dry_run=true").hardware
    assert hardware.ranks == (int(count[1]) if count else 1) or preset == "auto"


@functools.cache
def keys_of(group, option):
    return set(command.compose("train", ["~recipe", f"{group}={option}"])[group])


@pytest.mark.parametrize("recipe", options("recipe"))
def test_a_recipe_sets_only_keys_that_survive_a_change_of_option(recipe):
    sets = yaml.safe_load((command.CONF / "recipe" / f"{recipe}.yaml").read_text())
    assert "model" not in sets
    for group in set(sets) & set(LEARNING_GROUPS):
        for option in options(group):
            assert set(sets[group]) <= keys_of(group, option)


def test_the_command_line_replaces_the_recipes_option_whole():
    config = command.compose("train", ["recipe=slm388", "model=base", "optimizer=adamw", "data=files"])
    assert config["model"] == command.compose("train", ["model=base"])["model"]
    assert config["data"] == command.compose("train")["data"]
    assert "momentum" not in config["optimizer"]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("trainer.step=3", "Unknown key trainer.step. Did you mean trainer.steps"),
        ("optimiser=adamw", "Did you mean optimizer"),
        ("optimiser.lr=1", "Did you mean optimizer"),
        ("optimizer=adamw optimizer.momentum=0.9", "Unknown key optimizer.momentum"),
        ("optimizer=muon", "optimizer=muon is not an option"),
        ("+model.depth=3", "Unknown key model.depth"),
        ("+steps=3", "Unknown key steps"),
        ("trainer.steps=0", "trainer.steps=0 .* greater than 0"),
        ("trainer.batch_size=many", "trainer.batch_size=many .* integer"),
        ("trainer.steps=5 trainer.epochs=1", "one of them"),
        ("optimizer.lr=-1", "optimizer.lr=-1"),
        ("optimizer.lr=nan", "optimizer.lr=nan"),
        ("optimizer.scaling=big", "match_adamw"),
        ("model.dim=30", "multiple of 4"),
        ("model.kv_heads=3", "must divide"),
        ("masking=clipped masking.low=0.9", "masking.low=0.9 must be below"),
        ("masking=polynomial masking.power=0", "masking.power=0"),
        ("masking._target_=nowhere.Schedule", "masking._target_=nowhere.Schedule cannot be imported"),
        ("masking._target_=mdlm.diffusion.Schedule", "lacks rate and slope"),
        ("hardware.precision=fp16", "'tf32', 'bf16' or 'float8'"),
        ("hardware=cpu4 hardware.mesh.replicate=3", "does not make the 4 processes"),
        ("hardware=a100x8 hardware.processes=999", "needs 999 CUDA GPU.*hardware.device=cpu"),
        ("data.path=missing.txt", "missing.txt"),
        ("init_from=/missing/run", "init_from=/missing/run does not exist"),
        ("recipe=sft", "Add init_from="),
        ("data.path=null", "data.path= is required"),
        ("trainer=3", "trainer is a group of keys"),
        ("--steps", "Cannot read the argument"),
    ],
)
def test_a_mistake_is_named_before_any_work(mistake, message):
    with pytest.raises(UserError, match=message):
        spec_of(*mistake.split())


@pytest.mark.parametrize("path", ["a,b=c [1].txt", 'it\'s "${HOME}" é', "ends in \\", "\\${x}\\'", "1e3"])
def test_a_path_arrives_as_typed(path):
    assert config_of(f"data.path={path}")["data"]["path"] == path


def test_a_users_own_classes_work_from_the_command_line(tmp_path):
    (tmp_path / "conf" / "masking").mkdir(parents=True)
    (tmp_path / "conf" / "masking" / "mine.yaml").write_text("_target_: mine.Scaled\ntop: 0.5\n")
    (tmp_path / "mine.py").write_text(
        "from mdlm.diffusion import Schedule\n"
        "class Scaled(Schedule):\n"
        "    def __init__(self, top): self.top = top\n"
        "    def rate(self, t): return self.top * t\n"
        "    def slope(self, t): return self.top + 0 * t\n"
    )
    (tmp_path / "conf" / "optimizer").mkdir()
    (tmp_path / "conf" / "optimizer" / "radam.yaml").write_text(
        "_target_: torch.optim.RAdam\nbetas: [0.9, 0.95]"
    )
    line = command_line("--config-dir=conf", "masking=mine", "optimizer=radam", "run_dir=mine")
    forks.finish(forks.Command(line, tmp_path))
    optimizer = ["optimizer=adamw", "optimizer._target_=torch.optim.RAdam", "optimizer.weight_decay=0"]
    train(tmp_path / "ours", "masking=clipped", "masking.low=0", "masking.high=0.5", *optimizer)
    assert weights_of(tmp_path / "mine") == weights_of(tmp_path / "ours")


def test_the_arms_of_a_sweep_never_share_a_folder(tmp_path):
    line = command_line("-m", "trainer.steps=2,0,3", "run_dir=sweep", "save.dir=bucket")
    output = forks.finish(forks.Command(line, tmp_path), code=1)
    assert output.count("error:") == 1  # and the arm after the mistake still ran
    arms = sorted(tmp_path.glob("sweep/trainer.steps-*"))
    assert [len(read_metrics(arm)) for arm in arms] == [0, 2, 3]
    assert sorted(path.name for path in (tmp_path / "bucket").iterdir()) == [arm.name for arm in arms[1:]]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["bucket", "sweep"]


def test_a_sampler_that_does_not_suit_the_objective_is_refused_before_training(tmp_path):
    with pytest.raises(UserError, match=r"sampler\.guidance"):
        train(tmp_path, "objective=block", "sampler.guidance=1", "trainer.prompts=[a]")
    assert not read_metrics(tmp_path)


def test_a_users_secret_stays_out_of_the_run_folder(tmp_path):
    config = {"data": {"hf_token": "s3cret", "tokenizer": "bytes"}}
    RunDir(tmp_path, tmp_path).record_start("id", config, ["+data.api_key=s3cret"], 1)
    written = "".join(file.read_text() for file in tmp_path.iterdir())
    assert "s3cret" not in written
    assert "tokenizer: bytes" in written
