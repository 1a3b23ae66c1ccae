"""Any layout of ranks learns what one process learns. Gradients are compared, since optimisers hide scale."""

import itertools
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

import mdlm
from mdlm.errors import UserError
from mdlm.tracking import read_metrics
from tests.images import toys as images
from tests.interop.pretrained import saved_encoder
from tests.parallel import forks, ranks
from tests.toys import assert_close, config_of, spec_of, train, weights_of

pytestmark = pytest.mark.slow

CHAT = "data.path={chat} trainer.seq_len=96 data.answer_tail=3 data.pack_conversations=false"
LONGER = "curriculum=slm388 curriculum.phases.2.after=3/4 curriculum.phases.1.ramp_until=1/2 trainer.steps=4"
# What is learned, and the keys of `hardware` with which the ranks run it. One process always runs it plainly.
CASES = {
    "muon": ("", ""),
    "adamw, untied": ("optimizer=adamw model.tied_head=false optimizer.spelling_lr_scale=0.5", ""),
    "normuon": ("optimizer=normuon_adamw model.kv_heads=1", ""),
    "uneven accumulation": ("trainer.batch_size=11 model.kv_heads=1", "micro_batch_size=2"),
    "reduced in every micro-batch": (
        "trainer.batch_size=11",
        "micro_batch_size=2 defer_reduction=false",
    ),
    "fewer sequences than ranks": ("trainer.batch_size=1 model.heads=8 trainer.grad_clip=null", ""),
    "sft": (CHAT, "micro_batch_size=1 activation_checkpoint=full"),
    "longer sequences, averaged": (f"{LONGER} trainer.ema_decay=0.5", "activation_checkpoint=2"),
    "blocks": (
        "objective=block objective.block_size=5 data.mask_id=101",
        "activation_checkpoint=ops",
    ),
    "lora": (
        "init_from={base} adapter=lora adapter.rank=3 trainer.ema_decay=0.5",
        "activation_checkpoint=full",
    ),
    "bf16": ("hardware.precision=bf16", ""),
    "bf16, untied": ("hardware.precision=bf16 model.tied_head=false", "activation_checkpoint=full"),
}
BANDS = "model=torchdiff model.head_dim=6 model.layers=1 trainer.steps=4"
# On two ranks only. Most layers sit a step out, and a rank with no sequence must still run the step's band.
BANDED_CASES = {
    "bands": (
        f"{BANDS} objective=block objective.block_size=5 trainer.batch_size=5",
        "micro_batch_size=2",
    ),
    "bands apart": (
        f"{BANDS} trainer.batch_size=1 model.shared_conditioning=false model.train_embedding=false",
        "",
    ),
    # Not banded, but two ranks are enough. The cut kernel must find the head gathered.
    "encoder": (f"init_from={{encoder}} {CHAT} trainer.seq_len=60", "micro_batch_size=2"),
    "bf16, encoder, lora": (
        "init_from={encoder} adapter=lora hardware.precision=bf16",
        "activation_checkpoint=2",
    ),
    "bf16, cut": ("hardware.precision=bf16", "loss=cut"),
    "bf16, cut, untied": ("hardware.precision=bf16 model.tied_head=false", "loss=cut"),
}
LAYOUTS = {"2 shards": (2, 1), "2 replicas": (2, 2), "3 shards": (3, 1), "4 shards": (4, 1), "2 x 2": (4, 2)}
LEARNED = [
    "optimizer=normuon_adamw",
    "trainer.ema_decay=0.5",
    "model.heads=8",
    "optimizer.spelling_lr_scale=0.5",
]  # every kind of saved state
RESUMED = [*LEARNED, "save.every=3", "save.keep=5", "trainer.eval_every=2"]
SAMPLED = ["trainer.prompts=[to]", "trainer.sample_every=2", "trainer.sample_length=4"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parity")
    records = [{"instruction": f"Say {n}", "output": "ab" * (1 + n % 2 * 24)} for n in range(40)]
    (folder / "chat.json").write_text(json.dumps(records))
    train(folder / "base", "trainer.steps=1")
    saved_encoder(folder / "encoder")
    return folder


def keys(folder, case):
    learned = (CASES | BANDED_CASES)[case][0].format(
        chat=folder / "chat.json", base=folder / "base", encoder=folder / "encoder"
    )
    steps = [] if "trainer.steps" in learned else ["trainer.steps=2"]
    # Both optimisers blow rounding errors up where a gradient is next to nothing. At the demo's learning rate that
    # moves the weights enough to show in the next step's gradients.
    return [*learned.split(), *steps, "optimizer.eps=1e-4", "optimizer.lr=1e-3"]


@pytest.fixture(scope="module")
def launched(folder):
    configs = {case: spec_of(*keys(folder, case)).config for case in CASES | BANDED_CASES}

    def run(name, count, *overrides):
        return {"config": config_of(f"run_dir={folder / name}", f"hardware.processes={count}", *overrides)}

    def trace(layout, case, hardware):
        return {
            "config": ranks.with_hardware(configs[case], hardware),
            "trace": str(folder / f"{layout} {case}"),
        }

    halfway = f"resume_from={folder}/two/checkpoints/step_00000003"
    images.write_idx(folder / "stripes", *images.stripes())
    drawing = images.keys(
        folder / "stripes", "trainer.eval_every=2", "optimizer.eps=1e-4", "optimizer.lr=1e-3"
    )
    tasks = {
        2: [
            run("images, two", 2, *drawing),
            run("two", 2, *RESUMED, *SAMPLED),
            run("two again", 2, *RESUMED, halfway),
            run("two, undisturbed", 2, *LEARNED, "save.background=false"),
            run("lora", 2, *keys(folder, "lora"), *SAMPLED, "save.every=1"),
            run(
                "lora again",
                2,
                *keys(folder, "lora")[1:],
                f"resume_from={folder}/lora/checkpoints/step_00000001",
            ),
            run("bands", 2, *keys(folder, "bands apart"), *SAMPLED, "trainer.eval_every=1"),
            trace("compiled", "muon", "processes=2 compile=true activation_checkpoint=2"),
            *(trace("2 shards", case, f"processes=2 {more}") for case, (_, more) in BANDED_CASES.items()),
        ],
        3: [run("three", 3, *RESUMED, halfway)],
        4: [run("four", 4, *RESUMED, halfway, "hardware.mesh.replicate=2")],
    }
    for layout, (count, replicas) in LAYOUTS.items():
        for case, (_, more) in CASES.items():
            tasks[count].append(trace(layout, case, f"processes={count} mesh.replicate={replicas} {more}"))

    for count in tasks:
        forks.on_ranks(ranks.work, tasks[count], count)
    ranks.work([trace("one", case, "") for case in configs])
    train(folder / "images, one", *drawing)
    train(folder / "one", *RESUMED, halfway)
    return folder


@pytest.mark.parametrize(
    ("layout", "case"),
    [
        *itertools.product(LAYOUTS, CASES),
        ("compiled", "muon"),
        *itertools.product(["2 shards"], BANDED_CASES),
    ],
)
def test_loss_gradients_and_weights_agree_with_one_process(launched, layout, case):
    one, many = load_file(launched / f"one {case}"), load_file(launched / f"{layout} {case}")
    assert one.keys() == many.keys()
    for name in one:
        if "bf16" in case:  # later steps would compare two roundings' different trajectories
            if name.startswith("1/"):
                assert_close(many[name], one[name], 0.02, name)
        elif name.startswith("count/"):
            continue
        elif name.endswith("self.key.bias"):  # softmax ignores it, so its gradient is rounding alone
            assert many[name].norm() < 1e-7
        elif case == "lora" and not name.startswith("1/"):
            # B starts at 0, so it holds nothing but Muon's updates, with all of their rounding.
            assert_close(many[name], one[name], 1e-4, name)
        else:
            assert_close(many[name], one[name], 1e-5, name)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_matrix_has_one_owner_and_each_rank_its_share(launched, layout):
    one, many = load_file(launched / "one muon"), load_file(launched / f"{layout} muon")
    (size, replicas), matrices = LAYOUTS[layout], many["count/matrices"]
    assert matrices.sum() == 2 * 7
    assert matrices.max() - matrices.min() <= 1
    assert many["count/exchanges"].tolist() == [2] * size
    assert many["count/held"].sum() == replicas * one["count/held"].item()


def test_validating_and_sampling_between_bands_changes_nothing(launched):
    one = load_file(launched / "one bands apart")
    for name, weight in load_file(launched / "bands" / "model" / "model.safetensors").items():
        assert_close(weight, one[f"weight/{name}"], 1e-5, name)


def test_two_ranks_resume_bit_for_bit(launched):
    assert weights_of(launched / "two again") == weights_of(launched / "two")
    assert weights_of(launched / "lora again") == weights_of(launched / "lora")


def test_images_give_the_same_curve_and_grid_on_two_ranks(launched):
    runs = launched / "images, one", launched / "images, two"
    for metric in ("train/loss", "train/grad_norm", "val/nelbo"):
        one, two = ([record[metric] for record in read_metrics(run) if metric in record] for run in runs)
        assert len(one) >= 3
        assert two == pytest.approx(one, rel=1e-5)
    assert len({(run / "samples" / "step_00000006.png").read_bytes() for run in runs}) == 1


def test_saving_validating_and_sampling_change_nothing(launched):
    assert weights_of(launched / "two, undisturbed") == weights_of(launched / "two")
    assert len(list((launched / "two" / "samples").iterdir())) == 3


@pytest.mark.parametrize("other", ["one", "three", "four"])
def test_a_checkpoint_of_two_ranks_continues_on_any_number(launched, other):
    expected, found = (load_file(launched / run / "model" / "model.safetensors") for run in ("two", other))
    for name in expected:
        assert_close(found[name], expected[name], 1e-5, name)
    losses = [[record["train/loss"] for record in read_metrics(launched / run)] for run in ("two", other)]
    assert losses[1] == pytest.approx(losses[0][3:], rel=1e-5)


@pytest.mark.parametrize("run", ["two", "three", "four"])
def test_a_sharded_checkpoint_loads_as_a_model(launched, run):
    ids = torch.arange(12)[None]
    sharded = mdlm.load(launched / run / "checkpoints" / "step_00000006")
    assert torch.equal(sharded.logits(ids), mdlm.load(launched / run / "model").logits(ids))


def test_a_missing_shard_is_never_taken_for_initial_weights(launched, tmp_path):
    copy = shutil.copytree(launched / "three" / "checkpoints" / "step_00000006", tmp_path / "copy")
    (copy / "checkpoint.json").unlink()
    next(copy.glob("shard-00002.*")).unlink()
    with pytest.raises(UserError, match=r"missing: embedding.weight"):
        mdlm.load(copy)
