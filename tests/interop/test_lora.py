"""LoRA: what is trained and stored, resuming, the base's identity, and exports that peft reads."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import mdlm
from mdlm.errors import UserError
from mdlm.export import export
from mdlm.parallel.devices import GIB
from mdlm.parallel.plan import make_plan
from mdlm.tracking import read_metrics
from mdlm.training import dry_run
from mdlm.training.spec import workload
from tests.checkpoint.runs import spec_of, train
from tests.interop.pretrained import IDS, assert_same, saved, saved_encoder, transformers
from tests.interop.test_diffusion_models import LLADA
from tests.toys import full_size_spec, trainer_from, weights_of

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_typed_shape")]

LORA = ["adapter=lora", "adapter.rank=2", "adapter.alpha=3", "optimizer.lr=0.05"]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    train(folder := tmp_path_factory.mktemp("base") / "run", "trainer.steps=3")
    return folder


def test_only_the_adapter_is_trained_and_stored_and_a_resume_is_exact(base, tmp_path):
    keys = [f"init_from={base}", *LORA, "trainer.ema_decay=0.5", "save.every=3"]
    train(run := tmp_path / "run", *keys)
    for file in run.rglob("*.safetensors"):
        assert all("lora_" in name or name in ("skipped", "smoothed") for name in load_file(file))
    before, after = (mdlm.load(each).model.state_dict() for each in (base, run))
    for name in before:
        rank = torch.linalg.matrix_rank(torch.atleast_2d(after[name] - before[name]), atol=1e-5)
        assert rank == (2 if name.startswith("layers") and before[name].ndim == 2 else 0), name
    nelbo = read_metrics(run)[-1]["val/nelbo"]
    merged = train(tmp_path / "merged", f"init_from={run}", "optimizer.lr=0", "trainer.steps=1")
    assert merged["nelbo"] == pytest.approx(nelbo, rel=1e-5)

    train(tmp_path / "other", *keys[1:], f"resume_from={run}/checkpoints/step_00000003")
    assert weights_of(tmp_path / "other") == weights_of(run)
    finished = weights_of(run)
    shutil.rmtree(run / "model")
    shutil.rmtree(run / "checkpoints" / "step_00000006")
    train(run, *keys)
    assert weights_of(run) == finished

    stacked = train(tmp_path / "stacked", f"init_from={run}", *LORA[:-1], "optimizer.lr=0", "trainer.steps=1")
    assert stacked["nelbo"] == pytest.approx(nelbo, rel=1e-5)
    assert torch.equal(mdlm.load(tmp_path / "stacked").logits(IDS), mdlm.load(run).logits(IDS))


def test_under_bf16_the_base_is_held_in_bf16_and_the_adapter_in_float32(base):
    state = trainer_from(spec_of(f"init_from={base}", *LORA, "hardware.precision=bf16")).state
    found = {("lora_" in name, weight.dtype) for name, weight in state.model.weights.items()}
    assert found == {(True, torch.float32), (False, torch.bfloat16)}


def test_a_moved_base_is_found_and_a_changed_one_is_refused(base, tmp_path):
    shutil.copytree(base / "model", tmp_path / "project" / "base")
    train(tmp_path / "project" / "run", f"init_from={tmp_path}/project/base", *LORA, "trainer.steps=1")
    expected = mdlm.load(tmp_path / "project" / "run").logits(IDS)
    project = (tmp_path / "project").rename(tmp_path / "moved")
    assert torch.equal(mdlm.load(project / "run").logits(IDS), expected)

    elsewhere = (project / "base").rename(tmp_path / "elsewhere")
    with pytest.raises(UserError, match=r"needs its base model .* base=NEW_PLACE"):
        mdlm.load(project / "run")
    export(str(project / "run"), str(tmp_path / "release"), "float32", base=str(elsewhere))
    assert torch.equal(mdlm.load(tmp_path / "release").logits(IDS), expected)
    assert not [
        file for file in (tmp_path / "release").iterdir() if tmp_path.name.encode() in file.read_bytes()
    ]
    longer = [f"init_from={elsewhere}", *LORA, "allow_changes=[init_from]"]
    train(project / "run", *longer, "trainer.steps=2")
    mdlm.load(project / "run")

    (elsewhere / "checksums.json").unlink()
    weights = load_file(elsewhere / "model.safetensors")
    weights["norm.weight"][0] += 1e-3
    save_file(weights, elsewhere / "model.safetensors")
    for attempt in (
        lambda: mdlm.load(project / "run"),
        lambda: train(project / "run", *longer, "trainer.steps=3"),
    ):
        with pytest.raises(UserError, match="now holds other weights"):
            attempt()


def test_an_adapter_outlives_the_further_training_of_its_base(base, tmp_path):
    shutil.copytree(base, parent := tmp_path / "base")
    train(tmp_path / "run", f"init_from={parent}", *LORA, "trainer.steps=1")
    expected = mdlm.load(tmp_path / "run").logits(IDS)
    before = weights_of(parent)
    mdlm.fit(f"run_dir={parent}", "trainer.steps=5", "save.keep=1", "save.best=false")
    assert weights_of(parent) != before
    assert torch.equal(mdlm.load(tmp_path / "run").logits(IDS), expected)
    mdlm.fit(f"run_dir={tmp_path / 'run'}", "trainer.steps=2")


@pytest.mark.parametrize("kind", ["ours", "llama", "gpt2", "bert"])
@torch.no_grad()
def test_peft_gives_the_logits_of_the_merged_model(base, tmp_path, without_mdlm, kind):
    peft = pytest.importorskip("peft")
    folder, ids = tmp_path / "base", 5 + IDS % 50
    if kind == "ours":
        export(str(base), str(folder), "float32")
        theirs = without_mdlm(transformers.AutoModel.from_pretrained, folder, trust_remote_code=True)
    else:
        theirs = (
            saved_encoder(folder) if kind == "bert" else saved(folder, kind, bos_token_id=0, eos_token_id=0)
        )
    with torch.enable_grad():
        train(tmp_path / "run", f"init_from={folder}", *LORA, "trainer.steps=2")
    export(str(tmp_path / "run"), str(tmp_path / "adapter"), "float32", merge=False)
    expected = mdlm.load(tmp_path / "run").logits(ids)[..., 5:60]

    def logits_of(model):
        if kind in ("ours", "bert"):
            return model(ids).logits[..., 5:60]
        logits = model(ids, attention_mask=torch.zeros(2, 1, 24, 24)).logits[..., 5:60]
        return torch.cat([logits[:, :1], logits[:, :-1]], dim=1)

    assert not torch.allclose(logits_of(theirs), expected, atol=1e-2)
    assert_same(logits_of(peft.PeftModel.from_pretrained(theirs, tmp_path / "adapter")), expected)
    with pytest.raises(UserError, match="PEFT's format"):
        mdlm.load(tmp_path / "adapter")


def test_what_lora_cannot_do_is_refused(base, tmp_path):
    for keys, message in [
        ([], "none is named"),
        ([f"init_from={base}", "hardware.processes=2", "hardware.mesh.tensor=2"], "mesh.tensor"),
        ([f"init_from={base}", "hardware.precision=float8", "hardware.float8.emulate=true"], "float8"),
    ]:
        with pytest.raises(UserError, match=message):
            spec_of(*LORA, *keys)
    with pytest.raises(UserError, match="has none"):
        export(str(base), str(tmp_path / "out"), "float32", merge=False)


def test_llada_8b_with_sequences_of_1024_fits_40_gib(tmp_path):
    sizes = {"d_model": 4096, "n_layers": 32, "n_heads": 32, "n_kv_heads": 32, "mlp_hidden_size": 12288}
    sizes |= {"embedding_size": 126464, "mask_token_id": 126336, "max_sequence_length": 4096}
    (tmp_path / "config.json").write_text(json.dumps(LLADA | sizes))
    mdlm.data.load_tokenizer("bytes").save(tmp_path)
    keys = f"recipe=adapt init_from={tmp_path} adapter=lora hardware=a100 trainer.seq_len=1024 dry_run=true"
    spec = full_size_spec(
        *keys.split(), "hardware.accelerator=A100 40GB", "data.path=bundled:tinyshakespeare"
    )
    plan = make_plan(
        spec.hardware, spec.meta_model, workload(spec), spec.hardware.planned_device(dry_run=True)
    )
    assert plan.fits
    assert 2 * 8.0e9 < dry_run.peak_memory(spec, plan.eager()).bytes < 36 * GIB
