import pytest
import torch
from torch import nn

from mdlm import diffusion as d
from mdlm.errors import UserError
from mdlm.models import Denoiser, ParameterSpec, Role
from mdlm.models.attention import block_mask, rotate
from mdlm.vocabulary import Vocabulary
from tests.toys import rows_of, toy_model, trainer_of


@pytest.mark.slow
@torch.no_grad()
def test_the_network_is_qwen3_without_the_causal_mask():
    transformers = pytest.importorskip("transformers")
    model = toy_model(size=11, dim=32, heads=4, kv_heads=2, rope_theta=500.0)
    for name, weight in model.named_parameters():
        if "norm" in name:
            weight.uniform_(0.5, 1.5, generator=torch.Generator().manual_seed(len(name)))
    shape = {"hidden_size": 32, "intermediate_size": 24, "num_hidden_layers": 2, "head_dim": 8}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    reference = transformers.Qwen3Model(
        transformers.Qwen3Config(vocab_size=12, rope_theta=500.0, **shape, **heads)
    )
    pairs = [([reference.embed_tokens], model.embedding), ([reference.norm], model.norm)]
    for theirs, ours in zip(reference.layers, model.layers, strict=True):
        attention, mlp = theirs.self_attn, theirs.mlp
        pairs += [
            ([attention.q_proj, attention.k_proj, attention.v_proj], ours.attention.qkv),
            ([attention.o_proj], ours.attention.out),
            ([attention.q_norm], ours.attention.query_norm),
            ([attention.k_norm], ours.attention.key_norm),
            ([mlp.gate_proj, mlp.up_proj], ours.mlp.gate_up),
            ([mlp.down_proj], ours.mlp.down),
            ([theirs.input_layernorm], ours.attention_norm),
            ([theirs.post_attention_layernorm], ours.mlp_norm),
        ]
    for modules, fused in pairs:
        for module, part in zip(modules, fused.weight.split([len(m.weight) for m in modules]), strict=True):
            module.weight.copy_(part)
    tokens = torch.arange(24).view(2, 12) * 7 % 12
    expected = reference(tokens, attention_mask=torch.zeros(2, 1, 12, 12)).last_hidden_state
    torch.testing.assert_close(model(tokens), expected, atol=1e-5, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:flex_attention called without")
@torch.no_grad()
def test_flex_attention_agrees_with_sdpa():
    model, tokens = toy_model(kv_heads=1), torch.arange(40).view(2, 20).numpy() % 5
    rows = rows_of(tokens, segments=tokens.cumsum(axis=1) // 17)
    batch = d.Blocks(3).batch(rows, tokens % 2 == 0, tokens, mask_id=5)
    flex = model(batch.tokens, batch.positions, block_mask(batch.visibility))
    torch.testing.assert_close(flex, model(batch.tokens, batch.positions, batch.visibility.dense()))


def test_initial_weights_depend_on_seed_and_name_alone():
    spec = ParameterSpec(Role.HIDDEN, (700, 30), std=0.5)
    whole = spec.initial(3, "a", range(700))
    assert torch.equal(
        whole, torch.cat([spec.initial(3, "a", rows) for rows in (range(300), range(300, 700))])
    )
    assert whole.std().item() == pytest.approx(0.5, rel=0.02)
    assert len(whole.unique(dim=0)) == 700
    assert not torch.equal(whole, spec.initial(4, "a", range(700)))
    assert not torch.equal(whole, spec.initial(3, "b", range(700)))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (
            lambda model: model.register_parameter("table", nn.Parameter(torch.ones(2, 2))),
            "table has no role",
        ),
        (lambda model: model.register_buffer("table", torch.ones(2)), "buffer table"),
        (lambda model: setattr(model.norm, "weight", model.layers[0].mlp_norm.weight), "share a parameter"),
    ],
)
def test_what_sharding_would_lose_is_refused(spoil, message):
    model = toy_model()
    spoil(model)
    with pytest.raises(UserError, match=message):
        model.specs()


def test_neighbour_init_points_each_head_at_a_near_position():
    options = {
        "dim": 128,
        "heads": 4,
        "kv_heads": 2,
        "qkv_bias": True,
        "rope_theta": 100.0,
        "init_scale": 0.3,
    }
    model = toy_model(**options, neighbour_init=True)
    attention = model.layers[0].attention
    query, key, value = (part.view(1, 1, -1, 32) for part in attention.qkv.bias.split(attention.qkv.parts))
    cos, sin = model.angles(torch.arange(41)[None])
    scores = torch.einsum("he,ke->hk", rotate(query, cos, sin)[0, 20], rotate(key, cos, sin)[0, :, 0])
    assert (scores.argmax(-1) - 20).tolist() == [-1, 1, -2, 2]
    assert not value.any()


def test_the_final_norm_runs_only_at_the_scored_positions_unless_forward_is_overridden():
    model, tokens, scored = toy_model(), torch.arange(8).view(2, 4) % 5, torch.tensor([6, 1, 1])
    expected, shapes = model(tokens).flatten(0, 1)[scored], []
    model.norm.register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape[:-1]))
    torch.testing.assert_close(model.hidden_at(scored, tokens, None, None), expected)
    assert shapes == [(3,)]

    class Doubled(type(model)):
        def forward(self, *inputs):
            return 2 * super().forward(*inputs)

    model.__class__ = Doubled
    torch.testing.assert_close(model.hidden_at(scored, tokens, None, None), 2 * expected)


class Mixer(nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.linear = nn.Linear(dim, dim)

    def forward(self, x, *, gain):
        return x + gain * self.linear(x).cumsum(1)


class OwnForward(Denoiser):
    """It names its modules as `Transformer` does its methods, and calls its layers with a keyword."""

    def __init__(self, vocabulary, dim, **unused):
        super().__init__(vocabulary)
        self.embed = nn.Embedding(vocabulary.inputs, dim)
        self.layers = nn.ModuleList([Mixer(dim)])
        self.finish = nn.RMSNorm(dim)

    def forward(self, tokens, positions=None, mask=None, caches=None):
        return self.finish(self.layers[0](self.embed(tokens), gain=0.5))

    def head(self):
        return self.embed.weight


class InParts(Denoiser):
    def __init__(self, vocabulary, dim, **unused):
        super().__init__(vocabulary)
        self.table = nn.Embedding(vocabulary.inputs, dim)
        self.layers = nn.ModuleList([Mixer(dim)])
        self.norm = nn.RMSNorm(dim)

    def embed(self, tokens, positions):
        return self.table(tokens)

    def blocks(self, x, positions, mask, caches, indices):
        return self.layers[0](x, gain=0.5)

    def finish(self, x):
        return self.norm(x)

    def head(self):
        return self.table.weight


@pytest.mark.slow
@pytest.mark.parametrize("recompute", ["none", "full"])
@pytest.mark.parametrize("kind", [OwnForward, InParts])
def test_a_users_network_trains_with_its_own_forward_or_in_three_parts(kind, recompute):
    keys = [f"model._target_={__name__}.{kind.__name__}", f"hardware.activation_checkpoint={recompute}"]
    trainer = trainer_of(*keys, "trainer.grad_clip=null")
    (batch,) = trainer.loader.batches(1)
    trainer.compute_gradients([batch])

    plain = kind(trainer.state.model.model.vocabulary, dim=16)
    plain.load_state_dict(trainer.state.model.weights)
    logits = plain.logits(plain(batch.tokens)).flatten(0, 1)[batch.scored]
    losses = nn.functional.cross_entropy(logits, batch.targets, reduction="none")
    (losses @ batch.weights / batch.counts[0]).backward()
    for name, weight in plain.named_parameters():
        torch.testing.assert_close(trainer.state.model.weights[name].grad, weight.grad)


def test_a_network_with_neither_is_refused():
    class OnlyHead(Denoiser):
        def head(self):
            return torch.zeros(2, 2)

    with pytest.raises(UserError, match="OnlyHead lacks forward"):
        OnlyHead(Vocabulary(2, 2)).specs()
