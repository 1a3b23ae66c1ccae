"""A user's model starts as its constructor says. tests/parallel/test_layouts.py has it on several ranks."""

import logging

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from mdlm.errors import UserError
from mdlm.models import ParameterSpec, Role, Transformer, initialisation
from mdlm.vocabulary import Vocabulary
from tests.toys import train

SIZES = {"dim": 16, "layers": 2, "heads": 2, "ff_dim": 22}


class Gated(Transformer):
    def __init__(self, vocabulary, **keys):
        super().__init__(vocabulary, **keys)
        self.gate = nn.Parameter(torch.zeros(16))
        self.plain = nn.Linear(16, 16)
        nn.init.zeros_(self.layers[0].mlp.down.weight)
        self.layers[1].mlp.down.weight.data *= 0.1

    def embed(self, tokens, positions):
        x = super().embed(tokens, positions)
        return x + self.gate * self.plain(x)


class Varied(Gated):
    def __init__(self, vocabulary, **keys):
        super().__init__(vocabulary, **keys)
        self.unset = nn.Parameter(torch.empty(16))
        self.table = nn.Parameter(torch.eye(4))
        self.slope = nn.PReLU()
        nn.init.orthogonal_(self.layers[0].attention.out.weight)
        self.embedding.weight.data[3] = 7

    def _spec(self, name, parameter):
        if name == "table":
            return ParameterSpec(Role.CONDITIONING, (4, 4))
        return (
            ParameterSpec(Role.VECTOR, (16,), mean=0.5)
            if name == "norm.weight"
            else super()._spec(name, parameter)
        )

    def initialise(self, seed):
        super().initialise(seed)
        self.plain.bias += 2


def test_what_a_constructor_sets_stands_and_the_rest_starts_as_ever():
    def build():
        return Varied(Vocabulary(9, 9), **SIZES)

    weights = initialisation.constructed_weights(build, seed=3)
    usual = Transformer(Vocabulary(9, 9), **SIZES)
    usual.initialise(3)
    expected = dict(usual.state_dict())
    expected["layers.0.mlp.down.weight"].zero_()
    expected["layers.1.mlp.down.weight"].mul_(0.1)
    expected["embedding.weight"][3] = 7
    expected["norm.weight"].fill_(0.5)
    expected |= {"gate": torch.zeros(16), "unset": torch.ones(16), "table": torch.eye(4)}
    expected |= {"slope.weight": torch.tensor([0.25]), "plain.bias": torch.full((16,), 2.0)}
    orthogonal = weights["layers.0.attention.out.weight"]
    torch.testing.assert_close(orthogonal @ orthogonal.T, torch.eye(16))
    del expected["layers.0.attention.out.weight"]
    torch.testing.assert_close({name: weights[name] for name in expected}, expected, rtol=0, atol=0)
    assert weights["plain.weight"].std() == pytest.approx(16**-0.5, rel=0.15)  # torch's would be 0.14
    torch.testing.assert_close(initialisation.constructed_weights(build, seed=3), weights, rtol=0, atol=0)


def test_a_model_too_large_to_build_whole_is_refused_with_the_remedy():
    model = Gated(Vocabulary(9, 9), **SIZES)
    with pytest.raises(UserError, match="specs_are_complete = True"):
        initialisation.check_memory(model, memory=1000)
    model.specs_are_complete = True
    initialisation.check_memory(model, memory=1000)


@pytest.mark.slow
def test_init_from_lists_new_parameters_and_starts_them_as_the_model_says(tmp_path, caplog):
    base = train(tmp_path / "base", "trainer.steps=1", "model.norm_eps=0.1", "model.qk_norm=false")
    with caplog.at_level(logging.INFO):
        keys = [f"init_from={tmp_path / 'base'}", f"model._target_={__name__}.Gated", "trainer.ema_decay=0.5"]
        gated = train(tmp_path / "gated", *keys, "optimizer.lr=0", "trainer.steps=1")
    assert "gate, plain.weight, plain.bias\n" in caplog.text
    assert gated["nelbo"] == pytest.approx(base["nelbo"], rel=1e-6)
    assert not load_file(tmp_path / "gated/model/model.safetensors")["gate"].any()
