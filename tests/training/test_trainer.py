import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from mdlm.errors import UserError
from mdlm.tracking import read_metrics
from tests.toys import train, trainer_of


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def gradient(*overrides):
    trainer = trainer_of("trainer.batch_size=7", *overrides)
    trainer.compute_gradients(trainer.loader.batches(1))
    return flat(weight.grad for weight in trainer.state.model.weights.values())


@pytest.fixture(scope="module")
def plain_gradient():
    """The loss as the paper writes it, through autograd and full logits."""
    trainer = trainer_of("trainer.batch_size=7")
    model, (batch,) = trainer.state.model.scorer.model, trainer.loader.batches(1)
    logits = model.logits(model(batch.tokens)).flatten(0, 1)[batch.scored]
    loss = (
        torch.nn.functional.cross_entropy(logits, batch.targets, reduction="none") @ batch.weights / (7 * 16)
    )
    return flat(torch.autograd.grad(loss, list(model.parameters())))


@pytest.mark.parametrize(
    "hardware",
    [
        *(f"micro_batch_size={rows}" for rows in (1, 2, 3, 7, 100)),
        *(f"activation_checkpoint={kind}" for kind in ("full", "ops", 2)),
    ],
)
def test_the_gradient_is_the_same_however_it_is_computed(plain_gradient, hardware):
    found = gradient("trainer.grad_clip=null", f"hardware.{hardware}")
    assert (found - plain_gradient).norm() < 2e-6 * plain_gradient.norm()


def test_clipping_keeps_the_direction_and_logs_the_norm_before_it(plain_gradient):
    trainer = trainer_of("trainer.batch_size=7", "trainer.grad_clip=0.01")
    trainer.compute_gradients(trainer.loader.batches(1))
    found = flat(weight.grad for weight in trainer.state.model.weights.values())
    torch.testing.assert_close(found, plain_gradient * 0.01 / plain_gradient.norm())
    assert trainer.metrics()["train/grad_norm"] == pytest.approx(plain_gradient.norm().item(), rel=1e-5)


def test_bf16_is_close_to_float32(plain_gradient):
    found = gradient("trainer.grad_clip=null", "hardware.precision=bf16")
    assert 0 < (found - plain_gradient).norm() < 0.02 * plain_gradient.norm()


def test_checkpointing_keeps_fewer_activations():
    def kept(kind):
        trainer = trainer_of(f"hardware.activation_checkpoint={kind}")
        with torch.profiler.profile(profile_memory=True) as profile:
            _held = trainer.state.model.scorer(trainer.loader.batches(1)[0])
        return sum(event.self_cpu_memory_usage for event in profile.events())

    none = kept("none")
    assert kept("full") < kept("ops") < none
    assert kept("full") < kept(2) < none


@pytest.mark.parametrize(
    "optimizer",
    [
        "optimizer=muon_adamw",
        "optimizer=normuon_adamw",
        "optimizer=adamw optimizer._target_=torch.optim.AdamW",
    ],
)
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_non_finite_step_changes_nothing_and_is_counted(optimizer, poison):
    trainer = trainer_of(*optimizer.split())

    def state():
        slots = [value for slots in trainer.state.optimizer.state.values() for value in slots.values()]
        return flat([*trainer.state.model.weights.values(), *slots])

    trainer.update(1, trainer.loader.batches(1))
    before, batches = state(), trainer.loader.batches(2)
    batches[0].weights[0] = poison
    trainer.update(2, batches)
    assert torch.equal(state(), before)
    assert trainer.state.skipped_in_a_row == 1
    trainer.update(3, trainer.loader.batches(3))
    assert state().isfinite().all()
    assert not torch.equal(state(), before)
    assert (trainer.metrics()["train/skipped_steps"], trainer.state.skipped_in_a_row) == (1, 0)


def test_many_non_finite_steps_stop_the_run(tmp_path):
    with pytest.raises(UserError, match=r"diverged.* 3 steps in a row.*optimizer\.lr"):
        train(tmp_path, "optimizer.lr=1e30", "trainer.max_skipped_steps=3", "trainer.steps=30")
    assert read_metrics(tmp_path)[-1]["train/grad_norm"] is None


def test_a_step_reads_no_value_back_from_the_device():
    trainer = trainer_of("trainer.ema_decay=0.9", "hardware.micro_batch_size=2")
    batches, called = trainer.loader.batches(1), set()

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            called.add(function)
            return function(*args, **(kwargs or {}))

    with Record():
        trainer.update(1, batches)
    assert torch.ops.aten.mm.default in called
    assert not called & {torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default}


def test_the_average_is_the_weighted_mean_of_the_steps():
    trainer = trainer_of("trainer.ema_decay=0.5")
    history = []
    for step in (1, 2, 3):
        trainer.update(step, trainer.loader.batches(step))
        history.append(flat(trainer.state.model.weights.values()))
    mean = (history[0] + 2 * history[1] + 4 * history[2]) / 7
    with trainer.inference():
        torch.testing.assert_close(flat(trainer.state.model.scorer.parameters()), mean)
    assert torch.equal(flat(trainer.state.model.scorer.parameters()), history[-1])
