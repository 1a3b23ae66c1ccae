"""TorchDiff's own files: the logits that it computed from them, training on, merging and sampling."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import mdlm
from mdlm import evaluate, sample
from mdlm.compat import merge
from mdlm.compat.sample import translate
from mdlm.config.command import compose
from mdlm.errors import UserError
from mdlm.tracking import read_metrics
from tests.compat.running import run, write_shards
from tests.toys import rows_of

WEIGHTS = "model_step_2500.safetensors"


@pytest.fixture(params=[".", "v0.1.74"])
def reference(request, shared_data):
    return shared_data / "torchdiff_checkpoint" / request.param


@pytest.fixture
def copy(shared_data, tmp_path):
    folder = tmp_path / "checkpoints"
    folder.mkdir()
    for name in (WEIGHTS, "config.json"):
        shutil.copyfile(shared_data / "torchdiff_checkpoint" / name, folder / name)
    return folder


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def test_all_three_sets_of_logits(reference):
    lm, expected = mdlm.load(reference / WEIGHTS), load_file(reference / "expected.safetensors")
    t = expected["t"]
    assert lm.model.bands.of(t.numpy()).tolist() == expected["band"].tolist()
    whole = lm.logits(expected["input_ids"], t)
    assert_close(whole[..., :-1], expected["logits"][..., :-1])
    assert whole[..., -1].isneginf().all()
    sampled = lm.logits(expected["sample_input_ids"], t, blocks=[0] * 10 + [1] * 4)
    assert_close(sampled[:, 10:, :-1], expected["sample_logits"][..., :-1])

    clean, noised = np.split(expected["canvas_input_ids"].numpy(), 2, axis=1)
    batch = lm.factorization.batch(rows_of(clean), noised == lm.mask_id, np.ones(clean.shape), lm.mask_id)
    with torch.no_grad():  # as training lays the rows out, and with the mask's column
        hidden = lm.model(batch.tokens, batch.positions, batch.visibility.dense(), time=t.numpy())
        assert_close(hidden[:, :12] @ lm.model.head().T, expected["canvas_logits"])


@pytest.mark.slow
def test_it_trains_on_from_its_step_and_never_opens_the_pickle(reference, tmp_path, caplog):
    folder = tmp_path / "checkpoints"
    folder.mkdir()
    for name in (WEIGHTS, "config.json"):
        shutil.copyfile(reference / name, folder / name)
    (folder / "optim_step_2500.pt").write_text("not even a pickle")
    before = mdlm.load(folder).model.state_dict()
    flags = (
        f"--data_dir {write_shards(tmp_path / 'data', 'a.bin')} --checkpoint_dir {folder} --total_steps 2501"
    )
    with caplog.at_level("INFO"):
        run(f"{flags} --checkpoint {folder / WEIGHTS} --batch_size 2 --seq_len 12")
    assert "left unread" in caplog.text
    assert [(each["step"], each["train/lr"]) for each in read_metrics(folder / "mdlm")] == [
        (2501, pytest.approx(3e-5, rel=1e-3))
    ]
    after = mdlm.load(folder / "mdlm").model.state_dict()
    changes = {
        name: (after[name] - before[name]).abs().max() for name in before if name.startswith("layers.")
    }
    assert {name.split(".")[1] for name, change in changes.items() if change} == {"4", "5"}  # band 2501 % 3
    assert max(changes.values()) < 1e-4
    with pytest.raises(UserError, match="and a later run"):
        mdlm.load(folder)


@pytest.mark.slow
def test_sampling_and_evaluation(copy, tmp_path):
    output, flags = tmp_path / "samples.jsonl", ["--checkpoint", str(copy / WEIGHTS), "--prompt", "1 2 3 4"]
    command = translate([*flags, "--max_new_tokens", "8", "--steps_per_canvas", "2", f"output={output}"])
    sample.main(compose("sample", command.overrides, sample.LITERAL))
    record = json.loads(output.read_text())
    assert (len(record["text"].split()), record["passes"], record["model_step"]) == (8, 4, 2500)
    with pytest.raises(UserError, match=r"--d is 64, and .* has 32"):
        translate([*flags, "--d", "64"])
    shard = write_shards(tmp_path, "a.bin", tokens=240) / "a.bin"
    result = evaluate.main(compose("evaluate", [f"checkpoint={copy}", f"data.path={shard}", "seq_len=24"]))
    ids = np.fromfile(shard, np.uint16).reshape(10, 24)
    assert result["nelbo"] == pytest.approx(float(mdlm.load(copy).nelbo(ids, 30).mean()), rel=0.03)


@pytest.mark.slow
def test_files_as_they_are_really_left_load_alike(copy, tmp_path):
    ids, t = torch.arange(12)[None].expand(3, -1), [0.9, 0.5, 0.1]
    expected, tensors = mdlm.load(copy).logits(ids, t), load_file(copy / WEIGHTS)
    repo = tmp_path / "repo" / "checkpoints"
    repo.mkdir(parents=True)
    save_file(
        {f"_orig_mod.module.{name}": each for name, each in tensors.items()}, repo / "step_70.safetensors"
    )
    save_file({name: 0 * each for name, each in tensors.items()}, repo / "step_8.safetensors")
    alone = mdlm.load(repo / "step_70.safetensors")
    (repo.parent / "config.json").write_text((copy / "config.json").read_text(), "utf-16", newline="\r\n")
    for lm, canvas in (
        (alone, 20),
        (mdlm.load(repo.parent), 4),
        (mdlm.load(repo / "step_70.safetensors"), 4),
    ):
        assert lm.logits(ids, t).equal(expected)
        assert (lm.factorization.block_size, lm.origin["step"]) == (canvas, 70)


@pytest.mark.parametrize(
    ("tensors", "settings", "message"),
    [
        ({"blocks.2.1.mlp.w_up.weight": None}, {}, r"missing: blocks.2.1.mlp.w_up.weight"),
        ({"lm_head.weight": torch.ones(2)}, {}, "unexpected.*lm_head.weight"),
        ({"t_w2.weight": torch.ones(2)}, {}, "another shape.*t_w2.weight"),
        ({"token_emb.weight": None}, {}, "no usable tensor token_emb.weight"),
        ({"adapters.0.norm.weight": torch.ones(2)}, {}, "deep-stack"),
        ({}, {"diff_blocks_num": 6}, "diff_blocks_num is 6, not 3"),
        ({}, {"canvas_size": "big"}, "canvas_size should be a valid integer"),
        ({}, {"mask_token_id": 96}, "past its vocabulary"),
    ],
)
def test_what_does_not_fit_is_named(copy, tensors, settings, message):
    changed = {
        name: each.clone() for name, each in (load_file(copy / WEIGHTS) | tensors).items() if each is not None
    }
    save_file(changed, copy / WEIGHTS)
    (copy / "config.json").write_text(json.dumps(json.loads((copy / "config.json").read_text()) | settings))
    with pytest.raises(UserError, match=message):
        mdlm.load(copy / WEIGHTS)


def test_a_torn_file_is_not_passed_over(copy):
    (copy / "model_step_5000.safetensors").write_bytes((copy / WEIGHTS).read_bytes()[:-9])
    with pytest.raises(UserError, match=r"model_step_5000\.safetensors cannot be read"):
        mdlm.load(copy)


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.slow
def test_each_merged_band_computes_what_it_did_in_its_own_file(copy, tmp_path, frozen):
    tensors, files = (
        load_file(copy / WEIGHTS),
        [copy / f"model_block_{b}_step_9.safetensors" for b in range(3)],
    )
    for band, file in enumerate(files):
        kept = {"token_emb.weight": tensors["token_emb.weight"]} if frozen else {}
        save_file({name: each.roll(band, 0) for name, each in tensors.items()} | kept, file)
    output = tmp_path / "out" / "merged.safetensors"

    def merged(*names):
        merge.merge(["--checkpoints", *map(str, names), "--output", str(output)])
        return mdlm.load(output)

    lm, ids = merged(*reversed(files)), torch.arange(12)[None]
    for file, t in zip(files, (0.9, 0.5, 0.1), strict=True):
        assert_close(lm.logits(ids, t), mdlm.load(file).logits(ids, t))
    assert (lm.factorization.block_size, "token_emb.weight" in load_file(output)) == (4, frozen)
    assert_close(
        merged(copy / WEIGHTS, *files[::2]).logits(ids, 0.5), mdlm.load(copy / WEIGHTS).logits(ids, 0.5)
    )
    with pytest.raises(UserError, match="No checkpoint gives band 1"):
        merged(*files[::2])
    with pytest.raises(UserError, match="both give band 0"):
        merged(files[0], *files)
    with pytest.raises(UserError, match="not an earlier result"):
        merge.merge(["--checkpoints", *map(str, files), "--output", str(files[0])])
