"""Tensor, context and pipeline parallelism on four ranks, against one process."""

import itertools
import json

import pytest
import torch
from safetensors.torch import load_file

import mdlm
from mdlm.errors import UserError
from mdlm.tracking import read_metrics
from tests.parallel import forks, ranks
from tests.toys import assert_close, config_of, spec_of, train, weights_of

pytestmark = pytest.mark.slow

# Grouped heads, and sizes that leave FSDP uneven shards which straddle the parts of a fused projection.
MODEL = "model.dim=24 model.heads=6 model.kv_heads=2 model.ff_dim=14 optimizer.eps=1e-4 optimizer.lr=1e-3"
MAIN = [
    "tensor=2",
    "context=2",
    "pipeline=2",
    "tensor=2 context=2",
    "pipeline=2 tensor=2",
]  # FSDP takes the rest
BIASES = "model.qkv_bias=true model.out_bias=true model.mlp_bias=true"
FLOAT8 = "hardware.precision=float8 hardware.float8.emulate=true trainer.batch_size=1"
SAME_ROUNDING = ("shard=4", "float8.all_gather=true")  # from float32 weights, as on one process
# What is learned, and the (mesh, other hardware keys) that must learn it too.
CASES = {
    "": [(mesh, "") for mesh in MAIN],
    f"optimizer=normuon_adamw {BIASES} model.shift=true objective=block objective.block_size=5": [
        ("tensor=2 context=2", "activation_checkpoint=ops"),
        ("pipeline=2 context=2", "activation_checkpoint=full"),
    ],
    "data.path={chat} trainer.seq_len=128 data.answer_tail=3 data.pack_conversations=true "
    "optimizer=adamw model.tied_head=false": [
        ("context=4", "micro_batch_size=4"),
        ("replicate=2 tensor=2", "activation_checkpoint=full"),
    ],
    # Two rounds, stages of unequal depth, micro-batches of unequal size, and empty ones.
    "objective=autoregressive model.layers=3 trainer.batch_size=35": [
        ("pipeline=2", "micro_batch_size=1 defer_reduction=false"),
        ("pipeline=2 replicate=2", "micro_batch_size=4"),
    ],
    "model.layers=4 optimizer=normuon_adamw curriculum=slm388 curriculum.phases.2.after=3/4 "
    "curriculum.phases.1.ramp_until=1/2 trainer.steps=4": [("pipeline=4", "")],
    "model.norm=layer model.norm_bias=true model.mlp=gelu model.rope_theta=null model.learned_positions=16": [
        ("tensor=2 context=2", ""),
        ("pipeline=2", ""),
    ],
    "optimizer=adamw optimizer._target_=torch.optim.AdamW +optimizer.foreach=true": [("tensor=2", "")],
    "model._target_=tests.parallel.ranks.OwnHead": [
        ("pipeline=2 tensor=2", "compile=true activation_checkpoint=full")
    ],
    "init_from={base} adapter=lora adapter.rank=3": [("pipeline=2 context=2", "")],
    "model.tied_head=false model.output_bias=true": [("pipeline=2 tensor=2", "")],
    "model.attention_every=2 optimizer.spelling_lr_scale=0.5": [
        ("tensor=2 context=2", ""),
        ("pipeline=2", ""),
    ],
    "hardware.precision=bf16": [("tensor=2 context=2", ""), ("pipeline=2", "")],
    FLOAT8: [("shard=4", ""), SAME_ROUNDING, ("tensor=2", "float8.all_gather=true")],
}
TRACES = [(learned, *layout) for learned, layouts in CASES.items() for layout in layouts]
RUN = """optimizer=normuon_adamw trainer.ema_decay=0.5 trainer.steps=3 save.every=2 trainer.eval_tokens=48
    trainer.eval_every=2 trainer.prompts=[to] trainer.sample_length=3 diagnostics=[layers,reconstruction]"""


def layout_keys(mesh, hardware=""):
    return " ".join(["processes=4", *(f"mesh.{axis}" for axis in mesh.split()), hardware])


def keys(learned, mesh=None):
    layout = [f"hardware.{key}" for key in layout_keys(mesh).split()] if mesh else []
    words = [*MODEL.split(), "trainer.steps=2", *learned.split(), *layout]
    return list({word.partition("=")[0]: word for word in words}.values())


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    folder = tmp_path_factory.mktemp("layouts")
    records = [{"instruction": f"Say {n}", "output": "ab" * (1 + n % 2 * 24)} for n in range(40)]
    (folder / "chat.json").write_text(json.dumps(records))
    train(folder / "base", *keys("trainer.steps=1"))
    places = {"chat": folder / "chat.json", "base": folder / "base"}
    configs = {each: spec_of(*keys(each.format(**places))).config for each in [*CASES, RUN]}
    saved = {name: str(folder / name / "checkpoints" / "step_00000002") for name in ("one", *MAIN)}

    def run(name, learned, mesh, *more):
        return {"config": config_of(*keys(learned, mesh), f"run_dir={folder / name}", *more)}

    tasks = [run(mesh, RUN, mesh) for mesh in MAIN]
    tasks.append(run("resumed", RUN, MAIN[-1], f"resume_from={saved[MAIN[-1]]}") | {"layer by layer": True})
    plain = "optimizer._target_=tests.parallel.ranks.PlainState save.every=1 trainer.eval_tokens=16"
    tasks.append(run("plain", plain, "shard=4"))
    tasks.append(
        run("plain resumed", plain, "shard=4", f"resume_from={folder}/plain/checkpoints/step_00000001")
    )
    for number, (learned, *layout) in enumerate(TRACES):
        config = ranks.with_hardware(configs[learned], layout_keys(*layout))
        tasks.append({"config": config, "trace": str(folder / f"trace {number}"), "traced": True})
    for mesh in MAIN:
        config = ranks.with_hardware(configs[RUN], layout_keys(mesh))
        tasks.append({"config": config, "checkpoints": saved, "restore": str(folder / f"on {mesh}")})

    train(folder / "one", *keys(RUN))
    forks.on_ranks(ranks.work, tasks, 4)
    alone = [
        {"config": configs[each], "trace": folder / f"one {number}"} for number, each in enumerate(CASES)
    ]
    ranks.work([*alone, {"config": configs[RUN], "checkpoints": saved, "restore": folder / "on one"}])
    return folder


@pytest.mark.parametrize("trace", TRACES, ids=" | ".join)
def test_loss_gradients_and_weights_agree_with_one_process(launched, trace):
    one = load_file(launched / f"one {list(CASES).index(trace[0])}")
    many = load_file(launched / f"trace {TRACES.index(trace)}")
    assert one.keys() == many.keys()
    if "precision" not in trace[0]:
        for name in (name for name in one if not name.startswith("count/")):
            # LoRA's B starts at 0, so it holds nothing but Muon's updates, with all of their rounding.
            is_only_updates = name.startswith("weight/") and name.endswith("lora_b")
            assert_close(many[name], one[name], 3e-5 if is_only_updates else 1e-5, name)
        return
    # Gradients are rounded to 3 bits in float8, so its noise is a tenth unless every product has the same inputs.
    tolerance = 0.02 if "bf16" in trace[0] or trace[1:] == SAME_ROUNDING else 0.15
    first = [name for name in one if name.startswith("1/")]  # later steps follow different trajectories
    gains = [name for name in first if one[name].ndim == 1]  # too short to judge one by one
    for names in [gains, *([name] for name in first if name not in gains)]:
        found, expected = (torch.cat([side[name].flatten() for name in names]) for side in (many, one))
        assert_close(found, expected, tolerance, names[0])


@pytest.mark.parametrize("mesh", MAIN)
def test_a_rank_holds_about_its_share_and_each_matrix_has_one_owner(launched, mesh):
    one, many = load_file(launched / "one 0"), load_file(launched / f"trace {MAIN.index(mesh)}")
    tied_copy = 257 * 24 * ("pipeline" in mesh)
    assert many["count/held"].max() < 1.05 * (one["count/held"] + tied_copy) / 4
    assert many["count/matrices"].sum() == 2 * 7


@pytest.mark.parametrize("mesh", MAIN)
def test_a_whole_run_logs_samples_and_exports_what_one_process_does(launched, mesh):
    for ours, theirs in zip(read_metrics(launched / mesh), read_metrics(launched / "one"), strict=True):
        assert ours.keys() == theirs.keys()
        for name in (name for name in ours if not name.startswith("perf/")):
            assert ours[name] == pytest.approx(theirs[name], rel=1e-4), name
    for file in (launched / "one" / "samples").iterdir():
        assert (launched / mesh / "samples" / file.name).read_bytes() == file.read_bytes()
    ids = torch.arange(12)[None]
    stored = mdlm.load(launched / mesh / "checkpoints" / "step_00000003").logits(ids)
    assert torch.equal(stored, mdlm.load(launched / mesh / "model").logits(ids))
    assert_close(stored, mdlm.load(launched / "one").logits(ids), 1e-5, "logits")


@pytest.mark.parametrize(("source", "target"), list(itertools.product(["one", *MAIN], MAIN)))
def test_a_checkpoint_moves_between_any_two_layouts(launched, source, target):
    one, many = load_file(launched / "on one"), load_file(launched / f"on {target}")
    for name in (name for name in one if name.startswith(f"{source}/")):
        assert_close(many[name], one[name], 1e-5 if "/next/" in name else 0, name)
        assert_close(one[name], one[name.replace(source, "one", 1)], 1e-5, name)


def test_a_split_run_resumes_bit_for_bit_and_samples_a_layer_at_a_time(launched):
    assert weights_of(launched / "resumed") == weights_of(launched / MAIN[-1])
    resumed, unbroken = (max((launched / run / "samples").glob("step*")) for run in ("resumed", MAIN[-1]))
    assert resumed.read_bytes() == unbroken.read_bytes()


def test_an_optimisers_plain_state_resumes_on_every_rank(launched):
    assert weights_of(launched / "plain resumed") == weights_of(launched / "plain")


@pytest.mark.parametrize(
    ("mesh", "learned", "message"),
    [
        ("tensor=2", "model._target_=tests.parallel.ranks.ExtraNorm", "cannot cut a ExtraNorm"),
        ("shard=4", f"{FLOAT8} hardware.float8.all_gather=true model.head_dim=6 model.ff_dim=15", "30 rows"),
        ("tensor=3", "", "tensor=3, which does not make the 4 processes"),
        (
            "tensor=4",
            "",
            "tensor=4 must divide the model's 6 query heads, 2 key/value heads and model.ff_dim=14",
        ),
        ("pipeline=4", "", "pipeline=4 is more than model.layers=2"),
        ("context=4", "trainer.seq_len=18", "4 equal spans, and sequences have 18 tokens"),
        ("context=2", "model=local", "cannot cut a model with .* model.convolution_reach=2"),
        ("pipeline=2", "model._target_=tests.parallel.ranks.OwnBlocks", "cannot cut a OwnBlocks"),
        ("tensor=2", "hardware.async_tensor=true", "needs CUDA GPUs"),
        ("tensor=2", "hardware.mesh._target_=mdlm.parallel.mesh.TorchCommsMesh", "only replicate and shard"),
        ("shard=4", "hardware.float8.all_gather=true", "Add hardware.precision=float8"),
    ],
)
def test_a_mesh_that_does_not_fit_is_refused_with_the_numbers(mesh, learned, message):
    with pytest.raises(UserError, match=message):
        spec_of(*keys(learned, mesh))
