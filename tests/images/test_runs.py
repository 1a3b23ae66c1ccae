"""From files of striped pictures to a model that draws them."""

import json
import math
import shutil

import numpy as np
import pytest
import torch
import yaml
from PIL import Image

import mdlm
from mdlm import evaluate, sample
from mdlm.config.command import compose
from mdlm.core.pixels import ImageFormat
from mdlm.errors import UserError
from mdlm.interop.release import write_release
from mdlm.models import ImageTransformer
from mdlm.sampling import Even, Painter, Sampler
from mdlm.sampling import sampler as sampler_module
from mdlm.vocabulary import Vocabulary
from tests import toys
from tests.images.toys import keys, stripes, train, write_idx
from tests.sampling.toys import config_of, save
from tests.tracking.conftest import service  # noqa: F401

pytestmark = pytest.mark.slow
LEARNS = ["trainer.batch_size=16", "trainer.log_every=60", "data.label_dropout=0.3"]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_idx(tmp_path_factory.mktemp("stripes"), *stripes())[0].parent


@pytest.fixture(scope="module")
def run(tmp_path_factory, data):
    train(
        folder := tmp_path_factory.mktemp("run"),
        data,
        *LEARNS,
        "trainer.steps=120",
        "trainer.sample_every=60",
    )
    return folder


def cells(file, zoom=1):
    """A saved grid as (lines, columns, height, width)."""
    picture = np.pad(np.asarray(Image.open(file))[::zoom, ::zoom], (0, 1))
    return picture.reshape(len(picture) // 4, 4, -1, 5).swapaxes(1, 2)[..., :3, :4]


def bright_line(images):
    return images.sum(axis=-1).argmax(axis=-1).tolist()


def draw(run, output, *overrides):
    plain = {key: yaml.safe_load(value) for key, value in (word.split("=") for word in overrides)}
    of_sampler = [f"{key}={plain.pop(key)}" for key in list(plain) if key.startswith("sampler")]
    sample.main(config_of("sample", *of_sampler, **{"checkpoint": str(run), "output": str(output)} | plain))
    return cells(output, zoom=4)


def score(run, data, *more):
    return evaluate.main(
        compose("evaluate", [f"checkpoint={run}", f"data.path={data}", *more], evaluate.LITERAL)
    )


def test_the_recipe_has_the_references_settings():
    config = compose("train", ["recipe=mnist"])
    stated = {
        "data": {"path": "hf://datasets/ylecun/mnist", "bins": 32, "label_dropout": 0.1},
        "model": {"dim": 256, "layers": 8, "heads": 16, "ff_dim": 1024, "rope_theta": 1e4, "rope_axes": 1},
        "optimizer": {"_target_": "mdlm.optim.AdamW", "lr": 3e-3, "betas": [0.9, 0.95], "weight_decay": 0.1},
        "lr_schedule": {"_target_": "mdlm.optim.Constant", "warmup_steps": 200},
        "trainer": {"grad_clip": 3, "batch_size": 256, "steps": 120_000, "eval_every": 250},
        "save": {"best": True},
    }
    assert {group: {key: config[group][key] for key in stated[group]} for group in stated} == stated
    spec = toys.spec_of("recipe=mnist", "trainer.seq_len=null", "dry_run=true")
    vocabulary = spec.meta_model.vocabulary
    assert (spec.trainer.seq_len, vocabulary.mask_id, vocabulary.outputs) == (785, 32, 32)


def test_a_run_saves_grids_with_a_column_for_each_class(run):
    assert sorted(file.name for file in run.glob("samples/*")) == ["step_00000060.png", "step_00000120.png"]
    assert bright_line(cells(run / "samples" / "step_00000120.png")) == [[0, 1, 2]] * 2


def test_a_stored_model_alone_draws_the_labels_asked_for(run, tmp_path, capsys):
    alone, output = shutil.copytree(run / "model", tmp_path / "model"), tmp_path / "a.png"
    assert bright_line(draw(alone, output)) == [[0, 1, 2]]
    assert capsys.readouterr().out.count("│") == 4
    chosen = [
        "labels=[2,0]",
        "count=3",
        "sampler.guidance=1",
        "sampler.pace.steps=4",
        f"gif={tmp_path}/a.gif",
    ]
    assert bright_line(draw(alone, output, *chosen, "batch_size=4")) == [[2, 0]] * 3
    with Image.open(tmp_path / "a.gif") as gif, Image.open(output) as png:
        masked = []
        for number in range(gif.n_frames):
            gif.seek(number)
            frame = np.asarray(gif.convert("RGB"))[::4, ::4]
            masked.append(int((frame[..., 0] != frame[..., 2]).sum()))
        assert masked == [72, 54, 36, 18, 0]
        assert (frame[..., 0] == np.asarray(png)[::4, ::4]).all()
        settings = json.loads(png.text["mdlm"])["settings"]
    sample.main(settings | {"output": str(tmp_path / "again.png"), "batch_size": 1})
    assert (cells(tmp_path / "again.png", 4) == cells(output, 4)).all()
    assert set(np.ravel(bright_line(draw(alone, output, "labels=none", "count=30")))) == {0, 1, 2}


def test_an_export_draws_too_and_its_card_says_how(run, tmp_path):
    write_release(run / "model", tmp_path / "release", torch.bfloat16)
    assert bright_line(draw(tmp_path / "release", tmp_path / "a.png")) == [[0, 1, 2]]
    assert "mdlm sample checkpoint=" in (tmp_path / "release" / "README.md").read_text()


def test_inpainting_keeps_what_is_given_and_completes_it(run, tmp_path):
    pixels = np.full((3, 4), 32, np.uint8)
    pixels[1, :2] = 224
    opaque = np.where(np.arange(4) < 2, 255, 0).astype(np.uint8) + 0 * pixels
    files = {
        "grey.png": Image.fromarray(pixels),
        "large.bmp": Image.fromarray(pixels.repeat(5, 0).repeat(5, 1)).convert("RGB"),
        "deep.png": Image.fromarray(pixels.astype(np.uint16) * 257),
        "clear.png": Image.fromarray(np.dstack([pixels, opaque])),
    }
    for name, image in files.items():
        image.save(tmp_path / name)
        erase = [] if name == "clear.png" else ["erase=[0,2,3,4]"]
        (drawn,) = draw(run, tmp_path / "out.png", f"image={tmp_path / name}", "count=5", *erase)
        assert (drawn[..., :2] == pixels[:, :2]).all()
        assert bright_line(drawn[..., 2:]) == [1] * 5


def test_guidance_drops_the_label_and_keeps_the_given_pixels(run, monkeypatch):
    lm, seen = mdlm.load(run), []
    monkeypatch.setattr(sampler_module, "draw", lambda logits, *_: seen.append(logits) or logits.argmax(-1))
    given = np.ma.array(stripes()[0][0], mask=np.arange(12) == 5)
    Painter(lm.network, Sampler(guidance=1.5)).paint([2], given=given)
    ids = [4 if at == 5 else pixel // 64 for at, pixel in enumerate(given.data.ravel().tolist())]
    conditional, null = lm.logits([[7, *ids], [4, *ids]])[:, 6]
    assert not torch.allclose(conditional, null, atol=0.01)
    torch.testing.assert_close(seen[0][0].float(), null + 2.5 * (conditional - null), atol=1e-4, rtol=0)


def test_bits_per_pixel_are_the_enumerated_bound(tmp_path):
    images, labels = stripes(6)
    write_idx(tmp_path / "data", images[:, :, :2], labels)
    train(tmp_path / "run", tmp_path / "data", "trainer.samples_per_class=0")
    assert not list(tmp_path.glob("run/samples/*"))
    model = mdlm.load(tmp_path / "run").model
    rows = np.column_stack([5 + labels, images[:, :, :2].reshape(6, 6) // 64]).tolist()
    exact = sum(toys.enumerated_nelbo(model, row, loss_mask=[False] + [True] * 6) for row in rows) / 36
    result = score(tmp_path / "run", tmp_path / "data", "draws=600")
    assert (result["tokens"], result["bits_per_pixel"]) == (36, pytest.approx(exact / math.log(2), rel=0.01))


def test_two_axes_of_rope_see_lines_and_columns():
    model = ImageTransformer(
        Vocabulary.of_images(ImageFormat(3, 4, 2, 2)),
        dim=8,
        layers=1,
        heads=1,
        ff_dim=8,
        rope_theta=4,
        rope_axes=2,
    )
    angles = torch.atan2(*reversed(model.angles(torch.arange(1, 13)[None])))[0, :, 0]
    expected = [[line, line / 2, column, column / 2] for line in range(3) for column in range(4)]
    torch.testing.assert_close(angles, torch.tensor(expected))


@pytest.mark.parametrize(
    "choice", ["objective=autoregressive", "objective=block objective.block_size=4", "model=tiny"]
)
def test_other_objectives_and_the_text_network_draw_too(data, tmp_path, choice):
    train(tmp_path, data, *LEARNS, "trainer.steps=60", "optimizer.lr=0.03", "model.layers=1", *choice.split())
    assert bright_line(cells(tmp_path / "samples" / "step_00000060.png")) == [[0, 1, 2]] * 2
    lm = mdlm.load(tmp_path)
    assert bright_line(Painter(lm.network, Sampler(Even(12), temperature=0)).paint([2, 1]).images) == [2, 1]


def test_it_resumes_exactly(data, tmp_path, caplog):
    caplog.set_level("INFO", "mdlm")
    same = ["save.every=3", "data.label_dropout=0.5", "trainer.batch_size=21"]  # past the end of an epoch
    whole, resumed = tmp_path / "whole", tmp_path / "resumed"
    train(whole, data, *same)
    shutil.copytree(whole, resumed, ignore=shutil.ignore_patterns("step_00000006*", "model"))
    train(resumed, data, *same)
    assert f"continuing from {resumed}/checkpoints/step_00000003" in caplog.text
    assert toys.weights_of(resumed) == toys.weights_of(whole)
    grid = "samples/step_00000006.png"
    assert (resumed / grid).read_bytes() == (whole / grid).read_bytes()
    with pytest.raises(UserError, match="other settings"):
        train(whole, data, *same, "data.label_dropout=0.2")


def test_every_tracker_gets_the_grid(service, data, tmp_path):  # noqa: F811
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    aim = pytest.importorskip("aim", reason="Aim has no build for this Python")
    train(tmp_path, data, "tracker=[wandb,tensorboard,aim]", f"tracker.aim.repo={tmp_path}")
    (event,) = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Images("samples")
    (tmp_path / "event.png").write_bytes(event.encoded_image_string)
    repo = aim.Repo.from_path(str(tmp_path))
    stored = aim.Run(repo.list_all_runs()[0], repo=repo)
    pictures = [
        Image.open(tmp_path / "event.png"),
        Image.open(next(tmp_path.glob("wandb/*/files/media/images/samples*"))),
        stored.get_image_sequence("samples", aim.storage.context.Context({}))
        .values.last_value()
        .to_pil_image(),
    ]
    stored.close()
    local = Image.open(tmp_path / "samples" / "step_00000006.png")
    assert [picture.convert("L").tobytes() for picture in pictures] == [local.tobytes()] * 3


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("labels=3", "label 3 is not a class of the model. Choose from 0 to 2"),
        ("labels=[0,-1]", "label -1 is not a class"),
        ("labels=seven", "labels=seven is not allowed"),
        ("labels=none sampler.guidance=1", "steers towards a label"),
        ("prompt=7", "prompt= does not apply"),
        ("checkpoint={text} labels=0", "labels= does not apply"),
        ("output={tmp}/a.jsonl", "would hold a PNG"),
        ("output={tmp}/in.png", "not an earlier result"),
        ("erase=[0,0,1,1]", "Add image="),
        ("image={tmp}/in.png", "leaves nothing to draw"),
        ("image={tmp}/in.png erase=[0,0,4,4]", "not a box within 3 × 4"),
        ("image={tmp}/out.png", "is also output="),
        ("image={tmp}/square.png", "Crop it"),
        ("image={text}/config.json", "cannot be read"),
        ("sampler/cache=dual", "Set sampler/cache=none"),
    ],
)
def test_a_mistake_in_sampling_is_named(run, tmp_path, mistake, message):
    Image.new("L", (4, 3)).save(tmp_path / "in.png")
    Image.new("L", (4, 4)).save(tmp_path / "square.png")
    text = save(tmp_path / "text") if "{text}" in mistake else None
    with pytest.raises(UserError, match=message):
        draw(run, tmp_path / "out.png", *mistake.format(tmp=tmp_path, text=text).split())
    assert not (tmp_path / "out.png").exists()


def test_a_mistake_in_training_or_scoring_is_named(run, data, tmp_path):
    mistakes = {
        "make a sequence of 13 tokens, not 16": keys(data, "trainer.seq_len=16"),
        "multiple of 16": keys(data, "model.dim=24", "model.heads=4"),
        "in 4 bins.* the data is .* in 8 bins": keys(data, f"init_from={run}", "data.bins=8"),
        "reads images, and the data is not": ["model=mnist"],
        "seq_len= is required for text": ["trainer.seq_len=null"],
    }
    for message, overrides in mistakes.items():
        with pytest.raises(UserError, match=message):
            toys.spec_of(*overrides)
    with pytest.raises(UserError, match="writes no text"):
        mdlm.load(run).generate()
    with pytest.raises(UserError, match="writes no text"):
        mdlm.load(run).chat([{"role": "user", "content": "7"}])
    with pytest.raises(UserError, match="are for text"):
        score(run, data, "samples=2")
    with pytest.raises(UserError, match="this is a model of text"):
        score(save(tmp_path / "text"), data, "data=mnist")
