"""Every pair of features, in a seeded set of runs on two ranks. A pair works, or is refused before training."""

import functools
import itertools
import json
import random

import numpy as np
import pytest

from mdlm.errors import UserError
from mdlm.tracking import read_metrics
from tests.images.toys import write_idx
from tests.parallel import forks, ranks
from tests.toys import config_of, train, trainer_of, weights_of

pytestmark = pytest.mark.slow

TWO = "hardware.processes=2"
FEATURES = {
    "data": {
        "text": "data.path={}/text.txt data.separator=| data.isolate_documents=true",
        "shards": "data.path={}/ids.npy data.tokenizer=bytes",
        "chat": "data.path={}/chat.json data.answer_tail=2 trainer.seq_len=80 data.pack_conversations=false",
        "packed chat": "data.path={}/chat.json data.answer_tail=2 trainer.seq_len=160 data.pack_conversations=true",
        "images": "data=mnist data.path={}/images data.bins=4 trainer.seq_len=null",
    },
    "objective": {
        "mdlm": "objective=mdlm",
        "block": "objective=block objective.block_size=3",
        "autoregressive": "objective=autoregressive",
        "annealed": "objective=annealed objective.anneal_steps=2",
    },
    "layout": {"one": "", "sharded": TWO}
    | {axis: f"{TWO} hardware.mesh.{axis}=2" for axis in ("tensor", "context", "pipeline")},
    "precision": {
        "fp32": "",
        "bf16": "hardware.precision=bf16",
        "float8": "hardware.precision=float8 hardware.float8.emulate=true",
    },
    "model": {
        "default": "",
        "shifted": "model.shift=true",
        "local": "model=local",
        "torchdiff": "model=torchdiff model.head_dim=8 model.layers=1",
    },
    "compile": {"eager": "hardware.compile=false", "compiled": "hardware.compile=true"},
    "resume": {"unbroken": "", "resumed": "save.every=1"},
    "sampler": {
        name: f"sampler={name}" for name in ["first_hitting", "ancestral", "confidence", "threshold", "remdm"]
    },
}
RUN = """trainer.steps=2 trainer.batch_size=4 trainer.eval_tokens=32 trainer.eval_draws=1 trainer.prompts=[a]
    trainer.sample_length=4 trainer.samples_per_class=1"""
REFUSED = {
    **dict.fromkeys(
        itertools.product(["local", "torchdiff"], ["tensor", "context", "pipeline"]), "cannot cut"
    ),
    **dict.fromkeys(
        itertools.product(["local"], ["block", "autoregressive"]),
        "need the whole sequence",
    ),
    **dict.fromkeys(
        itertools.product(["torchdiff"], ["autoregressive", "annealed"]), "reads the noise level"
    ),
    ("shifted", "autoregressive"): "shifts the input already",
}


def pairs_of(options):
    return set(map(frozenset, itertools.combinations(options, 2)))


def covering_runs(seed=0):
    """Yield runs greedily, each time the one that adds the most pairs for its cost. Sets of pairs are bit masks."""
    options = itertools.chain(*FEATURES.values())
    bits = {}
    for number, pair in enumerate(itertools.combinations(options, 2)):
        bits[pair] = bits[pair[::-1]] = 1 << number
    refused = sum(bits[pair] for pair in REFUSED)
    candidates = []
    for run in itertools.product(*FEATURES.values()):
        pairs = sum(map(bits.get, itertools.combinations(run, 2)))
        if not pairs & refused:
            candidates.append((run, pairs, 1 + ("compiled" in run) + ("resumed" in run) / 4))
    candidates = random.Random(seed).sample(candidates, len(candidates))
    left = functools.reduce(int.__or__, (pairs for _, pairs, _ in candidates))
    while left:
        run, pairs, _ = max(candidates, key=lambda each: (each[1] & left).bit_count() / each[2])
        left &= ~pairs
        yield run


RUNS = list(covering_runs())


def keys(folder, options):
    chosen = [each[name] for each in FEATURES.values() for name in options if name in each]
    if "images" in options and not {"local", "torchdiff"} & set(options):
        chosen.append("model=mnist_laptop")
    return [key.format(folder) for key in " ".join([RUN, *chosen]).split()]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, numbers = tmp_path_factory.mktemp("pairs"), np.random.default_rng(0)
    (folder / "text.txt").write_text("|".join(f"number {n} is here" for n in range(60)))
    np.save(folder / "ids.npy", numbers.integers(256, size=900, dtype=np.uint16))
    records = [{"instruction": f"Say {n}", "output": "ab" * (1 + n % 4)} for n in range(40)]
    (folder / "chat.json").write_text(json.dumps(records))
    write_idx(folder / "images", numbers.integers(256, size=(40, 3, 5)), np.arange(40) % 2)
    return folder


@pytest.fixture(scope="module")
def trained(folder):
    tasks = {True: [], False: []}
    for number, options in enumerate(RUNS):
        starts = {f"{number}": []}
        if "resumed" in options:
            starts[f"{number} resumed"] = [f"resume_from={folder}/{number}/checkpoints/step_00000001"]
        for name, start in starts.items():
            config = config_of(*keys(folder, options), f"run_dir={folder / name}", *start)
            tasks["one" in options].append({"config": config, "traced": True})
    forks.on_ranks(ranks.work, tasks[False], 2)
    ranks.work(tasks[True])
    return folder


@functools.cache
def plain_step(folder, data, objective, model):
    """Return the first step's metrics on one process, eager and in float32."""
    trainer = trainer_of(*keys(folder, [data, objective, model]))
    trainer.compute_gradients(trainer.loader.batches(1))
    return trainer.metrics()


def test_the_runs_hold_every_pair_that_is_not_refused():
    wanted = {
        frozenset(pair)
        for a, b in itertools.combinations(FEATURES.values(), 2)
        for pair in itertools.product(a, b)
    }
    assert set().union(*map(pairs_of, RUNS)) == wanted - set(map(frozenset, REFUSED))


@pytest.mark.parametrize("options", RUNS, ids=", ".join)
def test_features_work_together(trained, options):
    run = trained / str(RUNS.index(options))
    (first, last), plain = read_metrics(run), plain_step(trained, *options[:2], options[4])
    tolerance = {"fp32": 1e-5, "bf16": 0.02, "float8": 0.1}[options[3]]
    for metric in ("train/loss", "train/grad_norm"):
        assert first[metric] == pytest.approx(plain[metric], rel=tolerance)
    assert 0 < last["val/nelbo"] < 7
    assert len(list((run / "samples").iterdir())) == 1
    if "resumed" in options:
        assert weights_of(f"{run} resumed") == weights_of(run)


@pytest.mark.parametrize("pair", REFUSED, ids=", ".join)
def test_the_others_are_refused_with_a_reason(folder, pair, tmp_path):
    with pytest.raises(UserError, match=REFUSED[pair]):
        train(tmp_path, *keys(folder, pair))
    assert not (tmp_path / "metrics.jsonl").exists()
