"""Public diffusion models, as tiny random ones: against transformers' decoders with a full mask, and a plain DiT."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional as F

import mdlm
from mdlm.errors import UserError
from mdlm.export import export
from mdlm.interop.locate import locate
from mdlm.sampling import ExactCache, NoCache, Sampler
from tests.checkpoint.runs import spec_of, train
from tests.interop.pretrained import IDS, assert_same, edit_config, saved, transformers

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_typed_shape")]

MASK = 260
NOISY = IDS.where(IDS % 3 > 0, MASK)
LLADA_NAMES = {
    "model.embed_tokens": "model.transformer.wte",
    "model.norm": "model.transformer.ln_f",
    "lm_head": "model.transformer.ff_out",
    "model.layers": "model.transformer.blocks",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ff_norm",
    "self_attn.o_proj": "attn_out",
    "self_attn.": "",
    "mlp.gate_proj": "ff_proj",
    "mlp.up_proj": "up_proj",
    "mlp.down_proj": "ff_out",
}
LLADA = {
    "model_type": "llada",
    "d_model": 24,
    "n_layers": 2,
    "n_heads": 4,
    "n_kv_heads": 2,
    "mlp_hidden_size": 20,
}
LLADA |= {
    "vocab_size": 257,
    "embedding_size": 264,
    "max_sequence_length": 64,
    "rope_theta": 1e4,
    "rms_norm_eps": 1e-6,
}
LLADA |= {
    "weight_tying": False,
    "block_type": "llama",
    "mask_token_id": MASK,
    "auto_map": {"AutoModel": "a.B"},
}


def saved_llada(folder):
    theirs = saved(folder)
    weights = {}
    for name, tensor in theirs.state_dict().items():
        for old, new in LLADA_NAMES.items():
            name = name.replace(old, new)
        weights[name] = tensor
    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(LLADA))
    return theirs


def saved_as(folder, model_type, family, **config):
    if model_type == "llada":
        return saved_llada(folder)
    theirs = saved(folder, family, **({"head_dim": 16} if family == "qwen3" else {}))
    edit_config(folder, model_type=model_type, mask_token_id=MASK, auto_map={"AutoModel": "a.B"}, **config)
    return theirs


def block_mask(size):
    block = torch.arange(24) // size
    return (block[None, :] <= block[:, None]).expand(2, 1, -1, -1)


@pytest.mark.parametrize(
    ("model_type", "family", "name", "block_size"),
    [
        ("llada", "llama", "model", 24),
        ("Dream", "qwen2", "model", 24),
        ("sdar", "qwen3", "model", 4),
        ("sdar", "qwen3", "SDAR-8B-Chat-b16", 16),
        ("a2d-llama", "llama", "model", 24),
        ("a2d-qwen2", "qwen2", "model", 24),
        ("a2d-qwen3", "qwen3", "model", 24),
    ],
)
def test_each_has_its_own_mask_shift_and_attention(tmp_path, model_type, family, name, block_size):
    theirs = saved_as(tmp_path / name, model_type, family)
    expected = theirs(NOISY, attention_mask=block_mask(block_size)).logits
    if model_type == "Dream":
        expected = torch.cat([expected[:, :1], expected[:, :-1]], dim=1)
    expected[..., MASK] = -torch.inf
    lm = mdlm.load(tmp_path / name)
    assert lm.mask_id == MASK
    assert_same(lm.logits(NOISY), expected)
    assert lm.generate("ab", 9, sampler=Sampler(cache=ExactCache())) == lm.generate(
        "ab", 9, sampler=Sampler(cache=NoCache())
    )


def test_the_attention_of_dllms_models_is_named_or_announced(tmp_path, caplog):
    theirs = saved_as(tmp_path / "tiny-bd3lm", "a2d-qwen3", "qwen3")
    assert mdlm.load(tmp_path / "tiny-bd3lm").factorization.block_size == 32
    assert "attention=32 is assumed" in caplog.text
    expected = theirs(NOISY, attention_mask=block_mask(8)).logits
    assert_same(mdlm.load(tmp_path / "tiny-bd3lm", attention=8).logits(NOISY)[..., :257], expected[..., :257])


@pytest.mark.parametrize(
    ("model_type", "family"), [("llada", "llama"), ("Dream", "qwen2"), ("sdar", "qwen3")]
)
def test_a_fine_tuned_model_goes_back_out_in_its_own_layout(tmp_path, model_type, family):
    saved_as(tmp_path / "base", model_type, family)
    before = load_file(tmp_path / "base" / "model.safetensors")
    export(str(tmp_path / "base"), str(tmp_path / "same"), "float32", layout="original")
    same = load_file(tmp_path / "same" / "model.safetensors")
    assert same.keys() == before.keys()
    assert all(torch.equal(same[name], before[name]) for name in before)

    train(tmp_path / "run", f"init_from={tmp_path / 'base'}", "trainer.steps=2")
    export(str(tmp_path / "run"), str(tmp_path / "tuned"), "float32", layout="original")
    original, written = (
        json.loads((tmp_path / each / "config.json").read_text()) for each in ("base", "tuned")
    )
    assert original.items() <= written.items()
    assert torch.equal(mdlm.load(tmp_path / "tuned").logits(NOISY), mdlm.load(tmp_path / "run").logits(NOISY))
    assert transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path / "tuned").mask_token_id == MASK


def test_a_layout_that_would_run_the_model_wrongly_is_refused(tmp_path):
    saved_llada(tmp_path / "llada")
    saved(tmp_path / "llama")
    for number, (base, key, message) in enumerate(
        [
            ("llada", "objective=block", "another objective"),
            ("llada", "model.rope_theta=50", "model.rope_theta is no longer"),
            ("llama", "objective=mdlm", "without a mask token"),
        ]
    ):
        train(tmp_path / str(number), f"init_from={tmp_path / base}", "trainer.steps=1", key)
        with pytest.raises(UserError, match=message):
            export(str(tmp_path / str(number)), str(tmp_path / "out"), "float32", layout="original")
    assert not (tmp_path / "out").exists()


def saved_dit(folder, **config):
    shapes = {"vocab_embed.embedding": (261, 24), "output_layer.norm_final.weight": (24,)}
    linears = {"sigma_map.mlp.0": (8, 256), "sigma_map.mlp.2": (8, 8)}
    linears |= {"output_layer.linear": (261, 24), "output_layer.adaLN_modulation": (48, 8)}
    for block in ("blocks.0", "blocks.1"):
        shapes |= {f"{block}.norm1.weight": (24,), f"{block}.norm2.weight": (24,)}
        shapes |= {f"{block}.attn_qkv.weight": (72, 24), f"{block}.attn_out.weight": (24, 24)}
        linears |= {
            f"{block}.mlp.0": (96, 24),
            f"{block}.mlp.2": (24, 96),
            f"{block}.adaLN_modulation": (144, 8),
        }
    for name, shape in linears.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    generator = torch.Generator().manual_seed(0)
    weights = {
        name: 0.2 * torch.randn(shape, generator=generator) + ("norm" in name)
        for name, shape in shapes.items()
    }
    weights["rotary_emb.inv_freq"] = 1e4 ** -(torch.arange(0, 6, 2) / 6)
    folder.mkdir()
    save_file({f"backbone.{name}": tensor for name, tensor in weights.items()}, folder / "model.safetensors")
    sizes = {
        "vocab_size": 261,
        "hidden_dim": 24,
        "n_blocks": 2,
        "n_heads": 4,
        "cond_dim": 8,
        "model_length": 64,
    }
    (folder / "config.json").write_text(json.dumps(sizes | {"time_conditioning": False} | config))
    return weights


def dit_logits(weights, ids, mask):
    """A diffusion transformer at noise level 0, with its modulation computed as it runs."""

    def linear(name, x):
        return F.linear(x, weights[f"{name}.weight"], weights.get(f"{name}.bias"))

    def norm(name, x, shift, scale):
        return F.layer_norm(x, [24]) * weights[f"{name}.weight"] * (1 + scale) + shift

    def rotated(heads):
        turned = torch.complex(*heads.chunk(2, -1)) * torch.exp(
            1j * torch.arange(24)[:, None] * weights["rotary_emb.inv_freq"]
        )
        return torch.cat([turned.real, turned.imag], -1)

    time = torch.cat([torch.zeros(128).cos(), torch.zeros(128).sin()])
    condition = F.silu(linear("sigma_map.mlp.2", F.silu(linear("sigma_map.mlp.0", time))))
    x = weights["vocab_embed.embedding"][ids]
    for block in ("blocks.0", "blocks.1"):
        values = linear(f"{block}.adaLN_modulation", condition).chunk(6)
        qkv = linear(f"{block}.attn_qkv", norm(f"{block}.norm1", x, *values[:2]))
        q, k, v = qkv.view(2, 24, 3, 4, 6).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(rotated(q), rotated(k), v, mask).transpose(1, 2).flatten(2)
        x = x + values[2] * linear(f"{block}.attn_out", mixed)
        hidden = F.gelu(linear(f"{block}.mlp.0", norm(f"{block}.norm2", x, *values[3:5])), approximate="tanh")
        x = x + values[5] * linear(f"{block}.mlp.2", hidden)
    final = linear("output_layer.adaLN_modulation", condition).chunk(2)
    return linear("output_layer.linear", norm("output_layer.norm_final", x, *final))


@pytest.mark.parametrize("config", [{"model_type": "mdlm"}, {"model_type": "bd3lm", "block_size": 4}])
def test_adaptive_norms_are_folded_into_the_weights(tmp_path, config):
    weights = saved_dit(tmp_path / "model", **config)
    expected = dit_logits(weights, NOISY, block_mask(config.get("block_size", 24)))
    lm = mdlm.load(tmp_path / "model")
    assert lm.mask_id == MASK
    assert_same(lm.logits(NOISY)[..., :MASK], expected[..., :MASK])
    spec = spec_of(f"init_from={tmp_path / 'model'}", "data.tokenizer=bytes", "data.vocab_size=261")
    assert spec.objective.factorization == lm.factorization
    edit_config(tmp_path / "model", time_conditioning=True)
    with pytest.raises(UserError, match="time_conditioning=True"):
        mdlm.load(tmp_path / "model")


def test_dreams_tokenizer_is_read_without_its_code(tmp_path):
    transformers.Qwen2Tokenizer(
        vocab={"a": 0, "b": 1, "ab": 2}, merges=[("a", "b")]
    ).backend_tokenizer.model.save(str(tmp_path))
    added = {
        "3": {"content": "<|endoftext|>", "special": True},
        "4": {"content": "<|mask|>", "special": True},
    }
    config = {
        "tokenizer_class": "DreamTokenizer",
        "auto_map": {"AutoTokenizer": ["theirs.DreamTokenizer", None]},
    }
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config | {"added_tokens_decoder": added}))
    tokenizer = mdlm.data.load_tokenizer(tmp_path)
    assert (tokenizer.encode("aba"), tokenizer.token_id("<|mask|>")) == ([2, 0], 4)


def test_a_user_adds_a_family_with_a_table(tmp_path, monkeypatch):
    theirs = saved_as(tmp_path / "model", "mine", "qwen2")
    with pytest.raises(UserError, match="model_type=mine"):
        locate(tmp_path / "model")
    monkeypatch.setenv("MDLM_FAMILIES", str(table := tmp_path / "families.yaml"))
    for text, message in [
        ("mine: {like: Dream, shift: 1}", "mine .* shift"),
        ("mine: {like: x}", "not a table"),
    ]:
        table.write_text(text)
        with pytest.raises(UserError, match=message):
            locate(tmp_path / "model")
    table.write_text("mine:\n  like: Dream\n  model: {shift: false}\n", encoding="utf-8-sig")
    expected = theirs(NOISY, attention_mask=block_mask(24)).logits
    assert_same(mdlm.load(tmp_path / "model").logits(NOISY)[..., :MASK], expected[..., :MASK])
