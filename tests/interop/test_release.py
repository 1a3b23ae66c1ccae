import dataclasses
import inspect
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import mdlm
from mdlm.checkpoint.model import TRANSFORMER, ModelConfig, meta_model, recipe_of, write_weights
from mdlm.config.command import compose
from mdlm.diffusion import Blocks, NextToken, WholeRow
from mdlm.errors import UserError
from mdlm.export import export as export_command
from mdlm.export import main
from mdlm.interop import layouts, release
from mdlm.interop.locate import locate
from mdlm.models import Transformer
from mdlm.sampling import Confidence, Sampler
from mdlm.tracking import read_metrics
from tests.checkpoint.runs import train
from tests.interop.pretrained import IDS, assert_same, edit_config, transformers
from tests.sampling import toys as sampling_toys

pytestmark = pytest.mark.slow

SHAPE = {"_target_": TRANSFORMER, "dim": 24, "layers": 2, "heads": 4, "ff_dim": 20}
IMPORTED = {
    "kv_heads": 2,
    "head_dim": 10,
    "qk_norm": False,
    "qkv_bias": True,
    "mlp_bias": True,
    "shift": True,
}
OLDER = {"norm": "layer", "norm_bias": True, "rope_theta": None, "learned_positions": 32}
YARN = {"kind": "yarn", "factor": 4, "original_context": 16, "low": 0.2, "high": 1.5, "gain": 1.2}


def export(checkpoint, output, dtype="float32"):
    export_command(str(checkpoint), str(output), dtype)
    return (output / "README.md").read_text()


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("private")
    (folder / "diary.txt").write_text("".join(f"Dear diary, day {n} was quiet. " for n in range(70)))
    mdlm.data.load_tokenizer("bytes").save(folder / "words")
    (folder / "words" / "tokenizer_config.json").unlink()  # it is then known by its path
    keys = [f"data.path={folder / 'diary.txt'}", f"data.tokenizer={folder / 'words'}"]
    train(folder / "run", *keys, "trainer.steps=4", "save.every=2", "data.allow_overlap=true")
    return folder / "run"


@pytest.mark.parametrize(
    ("options", "factorization", "mask_id"),
    [
        ({"rope_theta": 100.0, "norm_eps": 0.1}, WholeRow(), 7),
        (IMPORTED | {"rope_scaling": YARN, "tied_head": False, "output_bias": True}, WholeRow(), 257),
        (IMPORTED | {"rope_scaling": YARN | {"kind": "llama3"}, "out_bias": True}, Blocks(5), 257),
        ({"rope_scaling": {"kind": "linear", "factor": 2}, "mlp": "relu"}, NextToken(), 257),
        (OLDER | {"mlp": "gelu_tanh", "mlp_bias": True}, WholeRow(), 257),
        (OLDER | {"mlp": "gelu", "norm_gain": False, "rope_theta": 50.0}, Blocks(5), 257),
    ],
)
@torch.no_grad()
def test_transformers_gives_the_same_logits(tmp_path, without_mdlm, options, factorization, mask_id):
    config = ModelConfig(SHAPE | options, recipe_of(factorization), 257, mask_id, 32, has_tokenizer=False)
    generator, source, output = torch.Generator().manual_seed(0), tmp_path / "source", tmp_path / "release"
    shapes = meta_model(config.model, config.vocabulary).named_parameters()
    source.mkdir()
    config.write(source, None)
    write_weights(
        source, [(n, torch.normal(float("norm" in n), 0.3, p.shape, generator=generator)) for n, p in shapes]
    )
    release.write_release(source, output, torch.float32, file_bytes=30_000)
    assert (output / "model.safetensors.index.json").exists()

    ids = IDS.where(IDS % 3 > 0, mask_id)
    expected = mdlm.load(source).logits(ids)
    assert torch.equal(mdlm.load(output).logits(ids), expected)
    theirs = without_mdlm(transformers.AutoModel.from_pretrained, output, trust_remote_code=True)
    assert_same(theirs(ids).logits, expected)
    padded, real = (torch.nn.functional.pad(tensor, (3, 2)) for tensor in (ids, torch.ones_like(ids)))
    assert_same(theirs(padded, real).logits[:, 3:-2], expected)

    usual = theirs(
        inputs_embeds=theirs.get_input_embeddings()(ids),
        position_ids=torch.arange(24).expand(2, -1),
        labels=(labels := IDS.where(ids == mask_id, -100).masked_fill(mask_id == IDS, -100)),
        output_hidden_states=True,
        use_cache=False,
    )
    assert_same(usual.loss, torch.nn.functional.cross_entropy(expected.transpose(1, 2), labels))
    assert len(usual.hidden_states) == 3

    lm = mdlm.load(source)
    canvases = [lm.canvas(prompt, 11) for prompt in (IDS[0, 1:8].tolist(), IDS[1, 3:8].tolist())]
    Sampler(order=Confidence(), temperature=0).fill(lm.network, canvases)
    real = torch.tensor([[1] * 7, [0, 0] + [1] * 5])
    generated = theirs.generate(IDS[:, 1:8], real, max_new_tokens=11, do_sample=False)
    assert generated[:, -11:].tolist() == [canvas.tokens[-11:].tolist() for canvas in canvases]
    past_the_context = theirs.generate(IDS[:, 1:8], max_new_tokens=40, steps=5, top_p=0.9, top_k=20)
    assert past_the_context.shape == (2, 47)
    assert mask_id not in past_the_context[:, 7:]


def test_a_run_is_exported_with_its_tokenizer_and_a_card_that_works(run, tmp_path, without_mdlm, capsys):
    output, last = tmp_path / "release", read_metrics(run)[-1]
    card = export(run, output, "bfloat16")
    assert f"{last['val/nelbo']:.3f} ± {last['val/nelbo_stderr']:.3f} nats" in card
    assert f"| {4 * 6 * 16} |" in card
    assert "optimizer.lr: 0.007\n" in card
    assert "chat=true" not in card
    for file in output.iterdir():
        assert run.parent.name.encode() not in file.read_bytes()
        assert b"diary" not in file.read_bytes()
    trained, rounded = load_file(run / "model" / "model.safetensors"), load_file(output / "model.safetensors")
    assert all(torch.equal(trained[name].bfloat16(), rounded[name]) for name in trained)

    here, there = (
        part.partition("```")[0]
        for part in card.replace("FOLDER_OR_REPO", str(output)).split("```python")[1:]
    )
    exec(here, {})
    without_mdlm(exec, there, names := {})
    text, lm = "naïve\r\n \x00字 .", mdlm.load(output)
    assert names["tokenizer"](text).input_ids == list(text.encode())
    assert names["tokenizer"].decode(list(text.encode())) == text
    assert names["model"].dtype == torch.bfloat16
    assert torch.allclose(names["model"](IDS).logits, lm.logits(IDS), atol=0.05)
    tokenizer = names["tokenizer"]
    assert tokenizer.mask_token_id == names["model"].config.mask_token_id == 257
    fill = transformers.pipeline("fill-mask", model=names["model"], tokenizer=tokenizer)
    likeliest = names["model"](torch.tensor([[*b"Dear di", 257]])).logits[0, -1].argmax()
    assert (
        fill([f"Dear di{tokenizer.mask_token}", tokenizer.mask_token], batch_size=2)[0][0]["token"]
        == likeliest
    )
    names["model"].save_pretrained(tmp_path / "saved")
    names["tokenizer"].save_pretrained(tmp_path / "saved")
    assert torch.equal(mdlm.load(tmp_path / "saved").logits(IDS), lm.logits(IDS))
    assert mdlm.load(tmp_path / "saved").tokenizer.same_ids(mdlm.load(run).tokenizer)

    tuned = train(
        tmp_path / "tuned",
        f"init_from={output}",
        "optimizer.lr=0",
        f"data.path={run.parent / 'diary.txt'}",
        "trainer.steps=1",
    )
    assert tuned["nelbo"] == pytest.approx(last["val/nelbo"], abs=0.02)
    assert export(output, tmp_path / "again", "bfloat16") == card


def test_a_checkpoint_on_its_own_tells_what_it_knows_and_no_secret(run, tmp_path):
    assert f"| {2 * 6 * 16} |\n| Validation NELBO | not measured" in export(
        run / "checkpoints" / "step_00000002", tmp_path / "early"
    )
    alone = shutil.copytree(run / "checkpoints" / "step_00000004", tmp_path / "alone")
    manifest = json.loads((alone / "checkpoint.json").read_text())
    manifest["settings"] |= {
        "optimizer.key": "hf_" + "x" * 34,
        "init_from": "runs/base",
        "optimizer.\n```\n<b>": 1,
    }
    (alone / "checkpoint.json").write_text(json.dumps(manifest))
    card = export(alone, tmp_path / "release")
    assert f"| {4 * 6 * 16} |\n| Validation NELBO | {manifest['nelbo']:.3f} nats" in card
    assert "hf_x" not in card
    assert "runs/base" not in card
    assert "<b>" in card.split("````")[1]


def test_what_the_code_for_transformers_lacks_is_exported_without_it(run, tmp_path, monkeypatch, caplog):
    from mdlm.models.modeling_mdlm import Shape

    ours = inspect.signature(Transformer).parameters
    assert {field.name for field in dataclasses.fields(Shape)} == set(layouts.PORTABLE_OPTIONS)
    assert all(field.default == ours[field.name].default for field in dataclasses.fields(Shape)[5:])

    source, output = shutil.copytree(run / "model", tmp_path / "source"), tmp_path / "release"
    (source / "checksums.json").unlink()
    model = ModelConfig.read(source).model
    monkeypatch.setattr(layouts, "PORTABLE_OPTIONS", set(layouts.PORTABLE_OPTIONS) - {"shift"})
    for change, obstacle in [
        ({"shift": False}, None),
        ({"shift": True}, "model.shift"),
        ({"_target_": "mine.Net"}, "mine.Net"),
    ]:
        edit_config(source, model=model | change)
        card, config = export(source, output), (output / "config.json").read_text()
        assert ("AutoModel" in card) == ("auto_map" in config) == any(output.glob("*.py")) == (not obstacle)
        assert not obstacle or obstacle in caplog.text
    caplog.clear()
    release.write_release(source, output, torch.float32)  # as an upload does, which asked for no such code
    assert not caplog.text


def test_a_failed_export_loses_nothing(run, tmp_path):
    source, output = shutil.copytree(locate(run), tmp_path / "source"), tmp_path / "release"
    (source / "checksums.json").unlink()  # its weights are edited below
    export(source, output)
    (output / "LICENSE").write_text("mine")
    export(source, output)
    before = {file.name: file.read_bytes() for file in output.iterdir()}
    assert before["LICENSE"] == b"mine"
    weights = load_file(run / "model" / "model.safetensors")
    for change, message in [
        ({"norm.weight": weights["norm.weight"] * 1e6}, "norm.weight holds values too large"),
        ({"norm.weight": weights["norm.weight"] * torch.nan}, "diverged"),
        ({"extra": torch.ones(1)}, "unexpected: extra"),
    ]:
        save_file(weights | change, source / "model.safetensors")
        with pytest.raises(UserError, match=message):
            export(source, output, "float16")
        with pytest.raises(UserError, match=message):
            export(source, tmp_path / "new", "float16")
        assert not (tmp_path / "new").exists()
    assert {file.name: file.read_bytes() for file in output.iterdir()} == before
    with pytest.raises(UserError, match="is the model"):
        export(output, output)
    (output / "README.md").write_text("My own words")
    for checkpoint, place, message in [
        (run, output, "has been edited"),
        (run, run, "not an earlier export"),
        (run, output / "LICENSE", "cannot be written"),
    ]:
        with pytest.raises(UserError, match=message):
            export(checkpoint, place)
    with pytest.raises(UserError, match=r"dtype=int8 .* 'bfloat16'"):
        main(compose("export", [f"checkpoint={run}", "output=new", "dtype=int8"]))


def test_generate_draws_from_the_models_distribution_and_pads_after_the_end(tmp_path, without_mdlm):
    source = sampling_toys.save(
        tmp_path / "source", context=8, model=sampling_toys.opinionated(3), tokenizer=None
    )
    export(source, tmp_path / "release")
    theirs = without_mdlm(
        transformers.AutoModel.from_pretrained, tmp_path / "release", trust_remote_code=True
    )
    torch.manual_seed(0)
    drawn = theirs.generate(torch.zeros(600, 1, dtype=torch.long), max_new_tokens=1, temperature=2.0)[:, 1]
    expected = (mdlm.load(source).logits([[0, 3]])[0, 1] / 2).softmax(-1)
    assert torch.allclose(drawn.bincount(minlength=3) / 600, expected, atol=0.06)
    for row in theirs.generate(drawn[:9, None], max_new_tokens=6, eos_token_id=[0, 1, 2], pad_token_id=9):
        assert row[2:].tolist() == [9] * 5
