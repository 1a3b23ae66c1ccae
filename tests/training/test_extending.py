"""docs/extending.md: its own text is what runs here."""

import json
import subprocess
import sys

import pytest
import torch
import yaml
from torch.nn import functional as F

import mdlm
from mdlm.errors import UserError
from mdlm.loss import ChunkedLoss, CrossEntropy, Loss
from mdlm.tracking import read_metrics
from tests.test_docs import blocks, commands
from tests.toys import ROOT, TINY, environment, spec_of, train, trainer_of, weights_of

pytestmark = pytest.mark.slow

PAGE = ROOT / "docs" / "extending.md"
Z_LOSS = ["task.loss._target_=mine.ZLoss", "+task.loss.weight=0.1"]
# One interpreter runs all the commands, since its start is slow.
DRIVER = """
import json, sys
from mdlm.__main__ import main

for words in json.loads(sys.argv[1]):
    sys.argv = ["mdlm", *words]
    main()
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("extending")
    loss, task, _ = blocks(PAGE, "python")
    (folder / "mine.py").write_text(f"{loss}\n{task}")
    (folder / "myconf/task/loss").mkdir(parents=True)
    for name, text in zip(["loss/z_loss", "skip_hard"], blocks(PAGE, "yaml"), strict=True):
        (folder / f"myconf/task/{name}.yaml").write_text(text)
    return folder


@pytest.fixture
def mine(folder, monkeypatch):
    monkeypatch.syspath_prepend(folder)
    yield
    sys.modules.pop("mine", None)


@pytest.fixture(scope="module")
def runs(folder):
    z_loss, skip_hard = ([*words, *TINY] for words in commands(PAGE))
    skip_hard.append("task.max_nats=5.2")
    both = [*skip_hard, "task/loss=z_loss"]
    lines = [
        z_loss,
        skip_hard,
        [*both, "run_dir=runs/one"],
        [*both, "run_dir=runs/two", "hardware.processes=2"],
    ]
    lines.append([*both, "run_dir=runs/dry", "hardware.processes=2", "dry_run=true"])
    done = subprocess.run(
        [sys.executable, "-c", DRIVER, json.dumps(lines)],
        cwd=folder,
        env=environment(),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return folder / "runs"


def curve(run, name="train/loss"):
    return [record[name] for record in read_metrics(run)]


@pytest.mark.parametrize("metric", ["train/loss", "train/grad_norm"])
def test_two_sharded_ranks_learn_what_one_process_does(runs, metric):
    assert curve(runs / "two", metric) == pytest.approx(curve(runs / "one", metric), rel=1e-5)


def test_the_task_skips_some_tokens_and_the_loss_adds_its_term(runs, tmp_path):
    train(tmp_path)
    plain = curve(tmp_path)[0]
    assert 0 < curve(runs / "easy")[0] < 0.9 * plain
    assert curve(runs / "z")[0] == pytest.approx(plain * (1 + 1e-3 * plain), rel=2e-3) != plain


def test_the_loss_is_recorded_and_the_model_loads_without_it(runs):
    config = yaml.safe_load((runs / "z" / "config.yaml").read_text())
    assert config["task"]["loss"] == {"_target_": "mine.ZLoss", "weight": 1e-3}
    assert "mine" not in sys.modules
    assert mdlm.load(runs / "z").logits([[1, 2]]).isfinite().all()


def test_the_gradient_is_that_of_the_loss_on_all_logits_at_once(mine):
    trainer = trainer_of(*Z_LOSS, "trainer.grad_clip=null")
    model, (batch,) = trainer.state.model.scorer.model, trainer.loader.batches(1)
    logits = model.logits(model(batch.tokens)).flatten(0, 1)[batch.scored]
    losses = F.cross_entropy(logits, batch.targets, reduction="none") + 0.1 * logits.logsumexp(-1) ** 2
    expected = torch.autograd.grad(losses @ batch.weights / batch.tokens.numel(), list(model.parameters()))
    trainer.compute_gradients([batch])
    torch.testing.assert_close([weight.grad for weight in model.parameters()], list(expected))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_loss_sees_one_chunk_of_real_classes_at_a_time(dtype):
    class Watching(CrossEntropy):
        def __call__(self, logits, targets):
            shapes.append((*logits.shape, logits.dtype))
            return super().__call__(logits, targets)

    shapes, generator = [], torch.Generator().manual_seed(0)
    hidden = torch.randn(12, 8, generator=generator).to(dtype).requires_grad_()
    matrix = torch.randn(10, 8, generator=generator).requires_grad_()
    targets, weights = torch.arange(12) % 10, torch.rand(12, generator=generator)
    total, _ = ChunkedLoss(Watching(), chunk_logits=160)(hidden, matrix, targets, weights)
    assert shapes == [(4, 10, torch.float32)] * 3
    expected = (
        F.cross_entropy(hidden.double() @ matrix.double().T, targets, reduction="none") @ weights.double()
    )
    tolerance = {"rtol": 0.03, "atol": 0.03} if dtype == torch.bfloat16 else {}
    found, expected = (torch.autograd.grad(loss, [hidden, matrix]) for loss in (total, expected))
    torch.testing.assert_close(found, expected, **tolerance)


def test_validation_stays_the_true_nelbo(mine, tmp_path):
    found = [train(tmp_path / name, "optimizer.lr=0", *keys) for name, keys in (("plain", []), ("z", Z_LOSS))]
    assert found[0]["nelbo"] == found[1]["nelbo"]
    assert curve(tmp_path / "plain") != curve(tmp_path / "z")


def test_a_run_continues_with_its_loss_and_a_change_is_refused(mine, tmp_path):
    train(tmp_path / "unbroken", *Z_LOSS, "lr_schedule=constant")
    train(tmp_path / "resumed", *Z_LOSS, "lr_schedule=constant", "trainer.steps=3")
    with pytest.raises(UserError, match=r"task\.loss: .*0\.1.* -> .*0\.5"):
        train(tmp_path / "resumed", "task.loss.weight=0.5")
    train(tmp_path / "resumed")
    assert weights_of(tmp_path / "resumed") == weights_of(tmp_path / "unbroken")


class Mean(Loss):
    def __call__(self, logits, targets):
        return F.cross_entropy(logits, targets)


class Learnt(torch.nn.Linear, CrossEntropy):
    def __init__(self):
        super().__init__(1, 1)


class InfiniteAtZero(Loss):
    def __call__(self, logits, targets):
        return F.cross_entropy(logits, targets, reduction="none") / torch.tensor(
            [id != 0 for id in targets.tolist()]
        )


def test_what_a_loss_makes_of_padding_does_not_count():
    metrics = []
    for keys in ([], [f"task.loss._target_={__name__}.InfiniteAtZero"]):
        trainer = trainer_of(*keys)
        (batch,) = trainer.loader.batches(1)
        assert (batch.weights == 0).any()
        trainer.update(1, [batch])
        metrics.append(trainer.metrics())
    assert metrics[1] == pytest.approx(metrics[0], rel=1e-5)


def test_a_dry_run_accepts_a_loss_that_reads_values(tmp_path):
    assert train(tmp_path, f"task.loss._target_={__name__}.InfiniteAtZero", "dry_run=true")["finished"]


def test_a_branch_is_told_to_name_its_loss_again(mine, tmp_path):
    train(tmp_path / "first", *Z_LOSS, "trainer.steps=2")
    with pytest.raises(UserError, match="never chooses your own classes"):
        train(tmp_path / "branch", f"resume_from={tmp_path / 'first'}")


def test_mistakes_with_a_loss_are_named(mine):
    trainer = trainer_of(f"task.loss._target_={__name__}.Mean")
    with pytest.raises(UserError, match="Mean must return one loss for each token"):
        trainer.compute_gradients(trainer.loader.batches(1))
    with pytest.raises(UserError, match=r"hardware\.loss=cut never forms the logits"):
        spec_of(*Z_LOSS, "hardware.loss=cut")
    with pytest.raises(UserError, match="Learnt has parameters, which no optimiser would train"):
        spec_of(f"task.loss._target_={__name__}.Learnt")
    for typed in ("loss=z_loss", "task.loss=z_loss"):
        with pytest.raises(UserError, match="task/loss"):
            spec_of(typed)
    with pytest.raises(UserError, match=r"Add \+task\.loss\.weight=VALUE"):
        spec_of("task.loss._target_=mine.ZLoss")
    with pytest.raises(UserError, match=r"subclass of mdlm\.loss\.Loss"):
        spec_of("task.loss._target_=torch.nn.CrossEntropyLoss")


def test_fit_works_twice_in_one_interpreter_with_a_class_of_its_own(folder):
    (folder / "book.txt").write_text("".join(f"Once upon a time, {n}. " for n in range(400)))
    loss, _, snippet = blocks(PAGE, "python")
    script = f"""{loss}
{snippet.replace("trainer.steps=100", "trainer.steps=2")}
keys = [*{TINY}, "task.loss._target_=__main__.ZLoss", "+task.loss.weight=1e-4", "run_dir=second"]
stopped = mdlm.fit(*keys, "trainer.max_hours=1e-9")
again = mdlm.fit(f"run_dir={{stopped.dir}}")
mdlm.fit(*{TINY}, "task/loss=z_loss", config_dir="myconf")
print(run.metrics["step"], stopped.finished, again.finished, again.metrics["step"], again.dir)
"""
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=folder, env=environment(), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines()[-1] == "2 False True 6 second"
