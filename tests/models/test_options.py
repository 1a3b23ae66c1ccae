"""The options of older models, against transformers' own networks with the same random weights."""

import inspect
import json
import re

import pytest
import torch

import mdlm
from mdlm.config.command import CONF, compose
from mdlm.diffusion import Blocks, WholeRow
from mdlm.errors import UserError
from mdlm.lm import LanguageModel
from mdlm.models import Transformer
from mdlm.models.layers import LayerNorm, RMSNorm
from mdlm.sampling import NoCache, Sampler
from tests.toys import spec_of, toy_model, train

pytestmark = pytest.mark.slow

TOKENS = torch.arange(24).view(2, 12) * 7 % 12
CAUSAL = torch.ones(1, 1, 12, 12).tril().bool()
PLAIN = {"size": 11, "norm": "layer", "norm_eps": 1e-5, "qk_norm": False}
GPT2 = PLAIN | {"rope_theta": None, "learned_positions": 12, "norm_bias": True}
GPT2 |= {"qkv_bias": True, "out_bias": True, "mlp_bias": True}
GPT2_NAMES = {"position_embedding": "wpe", "embedding": "wte", "layers": "h", "^norm": "ln_f"}
GPT2_NAMES |= {"attention_norm": "ln_1", "attention.qkv": "attn.c_attn", "attention.out": "attn.c_proj"}
GPT2_NAMES |= {"mlp_norm": "ln_2", "mlp.up": "mlp.c_fc", "mlp.down": "mlp.c_proj"}


def randomised(**options):
    model, generator = toy_model(**options).requires_grad_(False), torch.Generator().manual_seed(0)
    for weight in model.parameters():
        weight.normal_(0, 0.5, generator=generator)
    return model


@pytest.mark.parametrize(("mlp", "theirs"), [("gelu_tanh", "gelu_new"), ("gelu", "gelu"), ("relu", "relu")])
def test_the_options_make_gpt2(mlp, theirs):
    transformers = pytest.importorskip("transformers")
    model, weights = randomised(mlp=mlp, **GPT2), {}
    for name, weight in model.named_parameters():
        for ours, other in GPT2_NAMES.items():
            name = re.sub(ours, other, name)
        weights[name] = weight.t() if ".c_" in name else weight
    shape = {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_inner": 24, "n_positions": 12, "vocab_size": 12}
    reference = transformers.GPT2Model(transformers.GPT2Config(activation_function=theirs, **shape)).eval()
    reference.load_state_dict(weights)
    expected = reference(TOKENS).last_hidden_state
    torch.testing.assert_close(model(TOKENS, mask=CAUSAL), expected, atol=2e-6, rtol=1e-5)


def test_layer_norm_without_gain_or_bias_makes_olmo():
    transformers = pytest.importorskip("transformers")
    model = randomised(norm_gain=False, **PLAIN)
    shape = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
    reference = transformers.OlmoModel(transformers.OlmoConfig(vocab_size=12, **shape))
    # Both list their matrices in one order, and fusing them only joins their rows.
    flat = torch.nn.utils.parameters_to_vector(model.parameters())
    assert len(flat) == reference.num_parameters()
    torch.nn.utils.vector_to_parameters(flat, reference.parameters())
    torch.testing.assert_close(model(TOKENS, mask=CAUSAL), reference(TOKENS).last_hidden_state)


@pytest.mark.parametrize("kind", [RMSNorm, LayerNorm])
def test_norms_compute_in_float32_from_bf16(kind):
    norm, x = kind(8, 1e-6, bias=True).bfloat16(), (100 + torch.arange(8.0) ** 2).bfloat16()
    norm.bias.data.fill_(0.5)
    exact = x.double() - (x.double().mean() if kind is LayerNorm else 0)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(norm(x), (exact / exact.square().mean().sqrt() + 0.5).float())


def test_every_option_has_every_key_and_the_shared_ones_are_the_constructors_defaults():
    parameters = dict(inspect.signature(Transformer).parameters)
    del parameters["vocabulary"]
    small = compose("train", ["model=small", "model.rope_theta=1e4"])["model"]
    assert all(each.default in (each.empty, small[name]) for name, each in parameters.items())
    for name in {file.stem for file in CONF.glob("model/*.yaml")} - {"torchdiff"}:
        assert set(parameters) < set(compose(f"model/{name}")["model"])


def test_an_older_network_trains_and_samples_past_its_table_but_runs_no_longer_sequence(tmp_path):
    keys = [f"model.{key}={json.dumps(value)}" for key, value in GPT2.items() if key != "size"]
    train(tmp_path, *keys, "model.mlp=gelu", "trainer.seq_len=12", "trainer.steps=2")
    lm = mdlm.load(tmp_path)
    assert lm.model.position_embedding.weight.shape == (12, 16)
    with pytest.raises(UserError, match="13 tokens do not fit"):
        lm.logits([[1] * 13])
    with pytest.raises(UserError, match="13 tokens do not fit"):
        LanguageModel(lm.model, WholeRow(), None, context=13)
    with pytest.raises(UserError, match=r"16 tokens do not fit .*learned_positions=12"):
        spec_of(*keys)
    for factorization in (WholeRow(), Blocks(4)):
        lm = LanguageModel(randomised(**GPT2), factorization, None, 12)
        assert len(lm.generate("1 2", 40).split()) == 40
        assert lm.generate("1 2", 40) == lm.generate("1 2", 40, sampler=Sampler(cache=NoCache()))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("model.mlp=geglu", "'gelu_tanh' or 'relu'"),
        ("model.learned_positions=true", "integer"),
        ("model.rope_theta=null model.rope_scaling={kind:linear,factor:2}", "turns it off"),
        ("recipe=mnist_laptop model.rope_theta=null", "turns it off"),
        ("recipe=mnist_laptop model.norm=batch", "'rms' or 'layer'"),
        ("recipe=mnist_laptop +model.norms=layer", "Did you mean model.norm"),
    ],
)
def test_a_mistake_is_named(mistake, message):
    with pytest.raises(UserError, match=message):
        spec_of(*mistake.split())
