"""Resuming a model that leaves one of the optimiser's groups without parameters."""

import pytest
from torch import nn

from mdlm.models import Denoiser, Role
from mdlm.training.trainer import Trainer
from tests.checkpoint.runs import train
from tests.checkpoint.test_resume import crashed
from tests.toys import weights_of

pytestmark = pytest.mark.slow


class OneLayer(Denoiser):
    """Its only layer is a matrix without a bias, or a norm's gain, which gives Muon nothing."""

    def __init__(self, vocabulary, dim, matrix, **unused):
        super().__init__(vocabulary)
        self.embedding = nn.Embedding(vocabulary.mask_id + 1, dim)
        self.layers = nn.ModuleList([nn.Linear(dim, dim, bias=False) if matrix else nn.RMSNorm(dim)])

    def forward(self, tokens, positions=None, mask=None, caches=None):
        return self.layers[0](self.embedding(tokens).cumsum(1))

    def head(self):
        return self.embedding.weight


@pytest.mark.parametrize(("matrix", "role"), [(True, Role.HIDDEN), (False, Role.VECTOR)])
def test_every_group_keeps_its_settings_and_its_state(tmp_path, monkeypatch, matrix, role):
    update, seen = Trainer.update, []

    def watched(trainer, step, batches):
        update(trainer, step, batches)
        groups = trainer.state.optimizer.param_groups
        seen.append({each["role"]: (each["lr"], each["betas"], each["weight_decay"]) for each in groups})

    monkeypatch.setattr(Trainer, "update", watched)
    keys = [f"model._target_={__name__}.OneLayer", f"+model.matrix={matrix}", "lr_schedule=constant"]
    keys += ["optimizer.lr=0.02", "optimizer.adamw_lr_scale=0.5", "optimizer.betas=[0.5,0.6]"]
    keys += ["optimizer.weight_decay=0.3"]
    train(tmp_path / "unbroken", *keys, "save.every=3")
    seen.clear()
    train(crashed(tmp_path / "unbroken", tmp_path / "resumed", 3), *keys)
    own = (0.02, (0.5, 0.6), 0.3) if matrix else (0.01, (0.5, 0.6), 0)
    assert seen == [{role: own, Role.EMBEDDING: (0.01, (0.5, 0.6), 0.3)}] * 3
    assert weights_of(tmp_path / "resumed") == weights_of(tmp_path / "unbroken")
