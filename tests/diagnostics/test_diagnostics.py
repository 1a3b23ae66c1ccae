import functools
import gzip
import json
import re
import shutil
import time
from collections import defaultdict
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import mdlm
from mdlm import diagnostics as d
from mdlm.diffusion import by_rate
from mdlm.tracking import read_metrics
from tests.parallel import forks, ranks
from tests.toys import ROOT, config_of, train, trainer_of, weights_of

pytestmark = pytest.mark.slow
ALL = ["diagnostics=[layers,reconstruction,profiler]", "diagnostics.profiler.every=6"]


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    """Two sources that share no byte."""
    folder = tmp_path_factory.mktemp("mixture")
    (folder / "digits.txt").write_text("0123456789" * 99)
    (folder / "letters.txt").write_text("abcdefg" * 99)
    return [
        f"data.path={folder}",
        "data.sources={digits: digits.txt, letters: letters.txt}",
        "data.allow_overlap=true",
    ]


def watched(trainer, *diagnostics, number=1, logged=True):
    step = d.Step(number, trainer.loader.batches(number), logged, validated=logged)
    trainer.callbacks = list(diagnostics)
    trainer.run_step(step)
    return step


def learned(run):
    return [{k: v for k, v in record.items() if not k.startswith("perf/")} for record in read_metrics(run)]


@pytest.mark.parametrize("keys", ["objective.complementary=true", "objective=block objective.block_size=5"])
def test_the_loss_by_rate_and_by_source_is_that_of_plain_logits(tmp_path, mixture, keys):
    trainer = trainer_of(*mixture, *keys.split(), "masking=cosine", "hardware.micro_batch_size=4")
    model, block = trainer.state.model.scorer.model, 5 if "block" in keys else 16
    losses, nats, tokens = defaultdict(list), defaultdict(float), defaultdict(int)
    for batch in trainer.loader.batches(1):
        hidden = model(batch.tokens, batch.positions, batch.visibility and batch.visibility.dense())
        log_probs, masked = model.logits(hidden).log_softmax(-1), batch.tokens[:, :16] == 257
        scored = zip(masked.nonzero().tolist(), batch.targets.tolist(), batch.weights.tolist(), strict=False)
        clean = batch.tokens[:, :16].masked_scatter(masked, batch.targets)
        sources = ["digits" if ord("0") <= row.median() <= ord("9") else "letters" for row in clean]
        for (row, column), target, weight in scored:
            around = masked[row, column // block * block :][:block].tolist()
            top = next(top for top in range(20, 101, 20) if 100 * sum(around) <= top * len(around))
            loss = -log_probs[row, column, target].item()
            losses[f"train/loss_by_rate/{top - 20:02}-{top}"].append(loss)
            nats[sources[row]] += weight * loss
        for source in sources:
            tokens[source] += 16
    expected = {name: np.mean(values) for name, values in losses.items()}
    expected |= {f"train/loss_by_source/{name}": nats[name] / tokens[name] for name in ("digits", "letters")}
    assert watched(trainer, d.LossBreakdown()).metrics == pytest.approx(expected, rel=1e-5)


def test_layer_norms_are_those_of_the_tensors(tmp_path):
    keys = ["hardware.micro_batch_size=4", "model.tied_head=false"]
    reference = trainer_of(*keys, "trainer.grad_clip=null")
    trainer = trainer_of(*keys, "trainer.grad_clip=0.01", "hardware.activation_checkpoint=full")
    before, after = reference.state.model.scorer.model, trainer.state.model.scorer.model
    found = watched(trainer, d.LayerNorms(), d.Reconstruction([0.5], 8)).metrics
    outputs = []
    with before.layers[1].register_forward_hook(lambda _, inputs, output: outputs.append(output)):
        for batch in reference.loader.batches(1):
            before(batch.tokens)  # at every position, where training skips the unmasked ones
    reference.compute_gradients(reference.loader.batches(1))
    assert found["activation_rms/layer_01"] == pytest.approx(torch.cat(outputs).square().mean().sqrt().item())
    for name, path in {"layer_00": "layers.0", "layer_01": "layers.1", "output": "output"}.items():
        old, new = (list(model.get_submodule(path).parameters()) for model in (before, after))
        tensors = {"grad": [p.grad for p in old], "weight": new, "update": list(map(torch.sub, new, old))}
        for kind, parts in tensors.items():
            norm = torch.cat([part.flatten() for part in parts]).norm().item()
            assert found[f"{kind}_norm/{name}"] == pytest.approx(norm, rel=1e-5)


def test_an_unlogged_step_runs_no_operation_more(tmp_path):
    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            called[-1].append(function)
            return function(*args, **(kwargs or {}))

    called, trainer = [], trainer_of()
    watched(trainer, logged=False)  # the first step also makes the optimiser's state
    for chosen in ([], [d.LossBreakdown(), d.LayerNorms(), d.Reconstruction([0.5], 8), d.Traces(every=6)]):
        called.append([])
        with Record():
            watched(trainer, *chosen, logged=False)
    assert called[0] == called[1] != []


def test_nothing_learned_changes_and_a_resume_repeats_every_figure(tmp_path):
    keys = ["trainer.ema_decay=0.5", "trainer.eval_every=4", "save.every=3", "save.keep=9"]
    train(tmp_path / "plain", *keys)
    train(tmp_path / "a", *keys, *ALL, "trainer.log_every=2")
    assert weights_of(tmp_path / "a") == weights_of(tmp_path / "plain")
    shutil.copytree(tmp_path / "a", tmp_path / "b", ignore=shutil.ignore_patterns("step_0000000[46]"))
    train(tmp_path / "b", *keys, *ALL, "trainer.log_every=2")
    assert learned(tmp_path / "b") == learned(tmp_path / "a")
    assert json.loads((tmp_path / "b" / "run.json").read_text())["starts"][1]["first_step"] == 4

    every_loss = [record["train/loss"] for record in read_metrics(tmp_path / "plain")]
    smoothed = np.average(every_loss, weights=0.98 ** np.arange(6)[::-1])
    assert learned(tmp_path / "b")[-1]["train/loss_smoothed"] == pytest.approx(smoothed)
    (trace,) = (tmp_path / "a" / "diagnostics").glob("*trace*")
    names = {event["name"] for event in json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]}
    assert (trace.name, "aten::mm" in names) == ("step_00000006_rank0_trace.json.gz", True)


def test_a_memorised_sequence_is_reconstructed_and_heavy_masking_costs_more(tmp_path):
    (tmp_path / "text.txt").write_text("abc" * 999)
    keys = "trainer.steps=40 trainer.log_every=40 optimizer.lr=0.03 trainer.eval_draws=16 diagnostics=reconstruction"
    train(tmp_path / "run", f"data.path={tmp_path / 'text.txt'}", "data.allow_overlap=true", *keys.split())
    text = (tmp_path / "run" / "diagnostics" / "step_00000040_reconstruction.txt").read_text()
    lm, last = mdlm.load(tmp_path / "run"), read_metrics(tmp_path / "run")[-1]
    for entry, count in zip(text.split("-" * 40), (3, 8, 14), strict=True):
        row = dict(line.split(": ") for line in entry.strip().splitlines())
        ids = torch.tensor([lm.mask_id if c == "░" else lm.tokenizer.encode(c)[0] for c in row["masked"]])
        filled = lm.tokenizer.decode(torch.where(ids == lm.mask_id, lm.logits(ids[None])[0].argmax(-1), ids))
        wrong = sum(a != b for a, b in zip(filled, row["original"], strict=True))
        assert (row["masked"].count("░"), row["reconstruction"]) == (count, filled)
        assert float(row["accuracy"]) == pytest.approx(1 - wrong / count, abs=1e-3)
    rates = [last[f"val/loss_by_rate/{bucket}"] for bucket in by_rate.BUCKETS]
    assert rates[0] < last["val/nelbo"] < rates[-1]


def test_ranks_measure_what_one_process_does(tmp_path, mixture):
    # Five sequences on two ranks, so that one rank's last micro-batch is a filler.
    keys = [*mixture, "trainer.steps=2", "trainer.batch_size=5", "trainer.eval_tokens=32"]
    watch = "diagnostics=[layers,reconstruction]"
    runs = {"plain": [], "sharded": [watch], "replicated": [watch, "hardware.mesh.replicate=2"]}
    two = ["hardware.processes=2", "hardware.micro_batch_size=1", "hardware.activation_checkpoint=full"]
    tasks = [{"config": config_of(*keys, *two, *runs[name], f"run_dir={tmp_path / name}")} for name in runs]
    forks.on_ranks(ranks.work, tasks, 2)
    assert weights_of(tmp_path / "sharded") == weights_of(tmp_path / "plain")
    train(tmp_path / "one", *keys, watch)
    for name in ("sharded", "replicated"):
        for found, expected in zip(learned(tmp_path / name), learned(tmp_path / "one"), strict=True):
            assert found == pytest.approx(expected, rel=1e-3)


def test_the_manuals_own_diagnostic_logs_its_metric(tmp_path, monkeypatch):
    (source,) = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs" / "tracking.md").read_text("utf-8"), re.DOTALL
    )
    (tmp_path / "my_diagnostic.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    train(tmp_path / "run", "+diagnostics.masked._target_=my_diagnostic.MaskedShare", "trainer.steps=1")
    assert 0 < read_metrics(tmp_path / "run")[0]["data/masked_share"] < 1


def test_hooks_neither_break_nor_repeat_a_compilation(tmp_path, monkeypatch):
    graphs = []

    def backend(graph, inputs, **_):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend, fullgraph=True))
    trainer = trainer_of("hardware.compile=true")
    trainer.state.model.scorer.training_loss = trainer_of().state.model.scorer.cross_entropy
    watched(trainer, logged=False)
    compiled = len(graphs)
    assert "activation_rms/layer_01" in watched(trainer, d.LossBreakdown(), d.LayerNorms(), number=2).metrics
    assert len(graphs) == compiled > 0


def test_memory_is_dumped_even_when_the_step_fails(tmp_path):
    """With torch's CUDA calls replaced by stand-ins of the same signatures."""
    trainer, memory = trainer_of(), torch.cuda.memory
    with (
        mock.patch.object(memory, "_record_memory_history_impl", autospec=True) as record,
        mock.patch.object(memory, "_dump_snapshot", autospec=True) as dump,
    ):
        snapshots = d.MemorySnapshots(every=4)
        snapshots.folder = tmp_path
        for number in (2, 4):
            watched(trainer, snapshots, number=number)
        with pytest.raises(MemoryError), mock.patch.object(trainer, "update", side_effect=MemoryError):
            watched(trainer, snapshots)
    assert [call.args[0] for call in record.call_args_list] == ["all", None] * 2
    assert [call.args[0] for call in dump.call_args_list] == [
        str(tmp_path / f"step_0000000{number}_rank0_memory.pickle") for number in (4, 1)
    ]


def test_a_wait_for_data_shows_in_its_own_step(tmp_path):
    meter, now, shares = trainer_of().meter, [time.perf_counter()], []

    def steps():
        for seconds in (0, 3, 0):
            now[0] += seconds
            yield

    with mock.patch("mdlm.tracking.throughput.time", perf_counter=lambda: now[0]):
        meter.read()
        for _ in meter.timed(steps()):
            now[0] += 1  # the step itself
            shares.append(meter.read()["perf/data_wait_share"])
    assert shares == pytest.approx([0, 0.75, 0])
