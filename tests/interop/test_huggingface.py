import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import mdlm
from mdlm.checkpoint.model import ModelConfig, meta_model
from mdlm.config.command import compose
from mdlm.errors import UserError
from mdlm.interop.families import translate
from mdlm.sampling import Sampler
from mdlm.vocabulary import Vocabulary
from tests.checkpoint.runs import spec_of, train
from tests.hub.conftest import hub  # noqa: F401
from tests.hub.loopback import Repo, contents_of
from tests.interop.pretrained import IDS, assert_same, edit_config, saved, transformers

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_typed_shape")]

STRETCHED = {"factor": 4.0, "original_max_position_embeddings": 16, "rope_theta": 50.0}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 0.5, "high_freq_factor": 2.0, **STRETCHED}
YARN = {"rope_type": "yarn", **STRETCHED}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    return folder, saved(folder, tie_word_embeddings=True)


@pytest.fixture
def copy(llama, tmp_path):
    return shutil.copytree(llama[0], tmp_path / "copy")


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "shard_size": "8KB", "rms_norm_eps": 0.1}),
        ("llama", {"rope_parameters": LLAMA3, "head_dim": 16, "tie_word_embeddings": True}),
        ("mistral", {"rope_parameters": {"rope_type": "linear", "factor": 3.0}, "tokenizer": False}),
        ("qwen2", {"rope_parameters": YARN | {"beta_fast": 1.5, "beta_slow": 0.2}}),
        ("qwen3", {"rope_parameters": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}, "head_dim": 16}),
        ("seed_oss", {"head_dim": 10}),
        ("gpt2", {"bos_token_id": 0, "eos_token_id": 0}),
        ("seed_oss", {"head_dim": 10, "attention_bias": False, "attention_out_bias": True}),
    ],
)
def test_an_import_gives_the_logits_of_transformers(tmp_path, family, settings):
    theirs, lm = saved(tmp_path, family, **settings), mdlm.load(tmp_path)
    assert lm.vocab_size == lm.mask_id == (257 if lm.tokenizer else 264)
    assert_same(lm.logits(IDS)[:, 1:], theirs(IDS).logits[:, :-1, : lm.vocab_size])
    assert torch.allclose(lm.model.embedding.weight[-1], lm.model.embedding.weight[:-1].mean(0), atol=1e-6)


def test_files_as_older_releases_saved_them(copy):
    edit_config(
        copy, rope_parameters=..., head_dim=..., rope_theta=70, rope_scaling={"type": "yarn", "factor": 2}
    )
    weights = {name: tensor.bfloat16() for name, tensor in load_file(copy / "model.safetensors").items()}
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"].clone()
    weights["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(3)
    save_file(weights, copy / "model.safetensors", {"format": "pt"})
    theirs = transformers.AutoModelForCausalLM.from_pretrained(copy, dtype=torch.float32)
    (copy / "config.json").write_text((copy / "config.json").read_text(), encoding="utf-8-sig")
    assert_same(mdlm.load(copy).logits(IDS)[:, 1:], theirs(IDS).logits[:, :-1, :257])


def test_the_shift_survives_training_saving_and_sampling(llama, tmp_path):
    folder, theirs = llama
    keys = [f"init_from={folder}", "optimizer.lr=0", "trainer.steps=1"]
    train(tmp_path / "causal", *keys, "objective=block", "objective.block_size=1")
    lm, expected = mdlm.load(tmp_path / "causal"), IDS[:1, :5]
    masked = IDS[:, :9].where(torch.arange(9) < 8, lm.mask_id)
    assert_same(lm.logits(masked)[:, -1], theirs(IDS[:, :8]).logits[:, -1, :257])
    for _ in range(8):
        expected = torch.hstack([expected, theirs(expected).logits[:, -1:, :257].argmax(-1)])
    canvas = lm.canvas(IDS[0, :5].tolist(), 8)
    Sampler(temperature=0, stop_at_eos=False).fill(lm.network, [canvas])
    assert canvas.tokens.tolist() == expected[0].tolist()

    # The autoregressive objective brings its own shift, and diffusion takes the network's up again after it.
    train(tmp_path / "next", *keys, "objective=autoregressive")
    train(tmp_path / "open", *keys[1:], f"init_from={tmp_path / 'next'}", "objective=mdlm")
    start = lm.model.embedding.weight.detach()[torch.hstack([torch.full((2, 1), 257), IDS[:, :-1]])]
    assert_same(mdlm.load(tmp_path / "next").logits(IDS), theirs(inputs_embeds=start).logits[..., :257])
    opened = mdlm.load(tmp_path / "open")
    all_see_all = theirs(IDS, attention_mask=torch.zeros(2, 1, 24, 24)).logits[:, :-1, :257]
    assert_same(opened.logits(IDS)[:, 1:], all_see_all)
    assert (opened.context, opened.trained_length) == (theirs.config.max_position_embeddings, 16)
    with pytest.raises(UserError, match="two places back"):
        spec_of(*keys, "objective=autoregressive", "model.shift=true")


def test_typed_keys_lie_over_the_stored_architecture(copy):
    edit_config(copy, rope_parameters=YARN)
    model = spec_of(f"init_from={copy}", "+model.rope_scaling.factor=8", "model.shift=false").meta_model
    assert (model.rope_scaling.kind, model.rope_scaling.factor, model.shift) == ("yarn", 8, False)
    assert spec_of(f"init_from={copy}", "model=tiny").meta_model.shift
    for mistake in ("+model.rope_scaling.factr=8", "+model.rope_scaling.factor=0", "model.head_dim=5"):
        with pytest.raises(UserError, match=r"model\.(rope_scaling|head_dim)="):
            spec_of(f"init_from={copy}", mistake)


def test_a_stored_class_of_our_own_needs_no_model_key(llama, tmp_path):
    shutil.copytree(mdlm.load(llama[0]).origin["folder"], tmp_path / "model")
    model, other_name = ModelConfig.read(tmp_path / "model").model, "mdlm.models.transformer.Transformer"
    edit_config(tmp_path / "model", model=model | {"_target_": other_name})
    assert spec_of(f"init_from={tmp_path}").config["model"]["_target_"] == other_name
    edit_config(tmp_path / "model", model=model | {"_target_": "mdlm.models.Projection"})
    with pytest.raises(UserError, match="may not choose the code"):
        spec_of(f"init_from={tmp_path}")


def test_the_smollm2_option_is_what_its_published_config_says():
    published = {"model_type": "llama", "vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536}
    published |= {"num_hidden_layers": 30, "num_attention_heads": 9, "num_key_value_heads": 3}
    published |= {"rms_norm_eps": 1e-5, "rope_theta": 100000, "tie_word_embeddings": True}
    imported = translate(published, Path()).model | {"shift": False}
    assert imported.items() <= compose("train", ["model=smollm2_135m"])["model"].items()


def test_the_seed_oss_option_is_what_its_published_config_says():
    published = {"model_type": "seed_oss", "vocab_size": 155136, "hidden_size": 5120, "rope_theta": 1e7}
    published |= {"num_hidden_layers": 64, "num_attention_heads": 80, "intermediate_size": 27648}
    option = compose("train", ["model=seed_oss_36b"])["model"]
    assert translate(published, Path()).model.items() <= option.items()
    count = sum(weight.numel() for weight in meta_model(option, Vocabulary(155136, 155135)).parameters())
    assert round(count, -7) == 36_150_000_000


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gemma"}, "model_type=gemma"),
        ({"model_type": "sdar_moe"}, "model_type=sdar_moe"),
        ({"model_type": "llada", "num_experts": 64}, "num_experts=64"),
        ({"hidden_act": "gelu", "is_causal": False}, "hidden_act=gelu, is_causal=False"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"auto_map": {"AutoModel": "theirs.Model"}}, "auto_map"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2}}, "rope_type=dynamic"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor=0.5"),
        ({"model_type": "mistral", "sliding_window": 32}, "sliding_window=32"),
        ({"model_type": "qwen2", "sliding_window": 32, "use_sliding_window": True}, "sliding_window=32"),
        (
            {"hidden_size": ..., "num_hidden_layers": 10**9},
            "hidden_size Field required; num_hidden_layers should be",
        ),
        ({"vocab_size": 100}, "257 ids, and the model has vocab_size=100"),
        ({"num_hidden_layers": 1}, "unexpected: layers.1.input_layernorm.weight"),
        ({"tie_word_embeddings": False}, "missing: lm_head.weight"),
        ({"num_key_value_heads": 4}, r"layers.0.self_attn.k_proj.weight is \(12, 24\), not \(24, 24\)"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused_by_name(copy, changes, message):
    edit_config(copy, **changes)
    for attempt in (lambda: mdlm.load(copy), lambda: spec_of(f"init_from={copy}", "dry_run=true")):
        with pytest.raises(UserError, match=message):
            attempt()


def test_nothing_runs_on_weights_that_failed_to_load(copy):
    file, norm = copy / "model.safetensors", "model.norm.weight"
    whole, weights = file.read_bytes(), {name: tensor.clone() for name, tensor in load_file(file).items()}
    renamed = {name.replace("model.norm", "model.ln_f"): tensor for name, tensor in weights.items()}
    index = json.dumps({"weight_map": {norm: "../copy/model-2.safetensors"}})
    for spoil, message in [
        (lambda: save_file(renamed, file), "missing: norm.weight\n  unexpected: ln_f.weight"),
        (lambda: save_file(weights | {"lm_head.weight": torch.ones(264, 24)}, file), "unexpected: lm_head"),
        (lambda: save_file(weights | {norm: weights[norm].to(torch.int8)}, file), "norm.weight as I8"),
        (lambda: save_file(weights | {norm: weights[norm] * torch.nan}, file), "not finite in model.norm"),
        (lambda: file.write_bytes(whole[:-9]), "model.safetensors cannot be read"),
        (lambda: file.write_text("version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
        (lambda: file.rename(copy / "pytorch_model.bin"), "Pickled weights"),
        (lambda: (copy / "model.safetensors.index.json").write_text(index), "lists .*model-2.safetensors"),
    ]:
        spoil()
        with pytest.raises(UserError, match=message):
            mdlm.load(copy)


def test_a_dry_run_fetches_no_weights_and_a_real_one_fetches_them_once(hub, tmp_path, monkeypatch):  # noqa: F811
    def fetched():
        return [request for request in hub.requests if re.fullmatch(r"GET .*\.safetensors", request)]

    monkeypatch.setenv("MDLM_CACHE", str(tmp_path / "cache"))
    theirs = saved(tmp_path / "repo", shard_size="30KB")
    hub.repos["models", "me/base"] = repo = Repo()
    repo.commit(contents_of(tmp_path / "repo") | {"consolidated.safetensors": b"the same weights again"})
    assert spec_of("init_from=me/base", "dry_run=true").meta_model.head().shape == (257, 24)
    assert not fetched()
    assert not list((tmp_path / "cache").rglob("*.safetensors"))
    for _ in range(2):
        assert_same(mdlm.load("me/base").logits(IDS)[:, 1:], theirs(IDS).logits[:, :-1, :257])
    assert len(fetched()) == len(set(fetched())) > 1
    assert "consolidated" not in str(fetched())


def test_the_36b_recipe_tunes_a_small_model_of_its_family_and_exports_bfloat16(tmp_path):
    saved(tmp_path / "base", "seed_oss", head_dim=10)
    (tmp_path / "chat.json").write_text(
        json.dumps([{"instruction": f"{n}?", "output": "ab"} for n in range(40)])
    )
    keys = f"recipe=sft_36b init_from={tmp_path}/base data.path={tmp_path}/chat.json trainer.epochs=1"
    train(tmp_path / "run", *keys.split(), "trainer.seq_len=256", "data.answer_tail=4")
    tuned = load_file(tmp_path / "run" / "model" / "model.safetensors")
    assert {tensor.dtype for tensor in tuned.values()} == {torch.bfloat16}
    base = mdlm.load(tmp_path / "base").model.state_dict()
    for name, weight in mdlm.load(tmp_path / "run").model.state_dict().items():
        torch.testing.assert_close(weight, base[name], atol=1e-3, rtol=2**-8)
