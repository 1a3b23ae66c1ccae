"""Every option in conf/ builds and runs, and every key changes something. Both are found from the files.

A new key needs a line in CHANGES, or else in TESTED_ELSEWHERE.
A new option needs nothing, unless it is in NEEDS or ALIKE.
"""

import functools
import sys

import pytest

from mdlm import jobs
from mdlm.errors import UserError
from scripts import keys
from tests.config import probes
from tests.config.probes import IMAGES
from tests.hub.conftest import hub, said  # noqa: F401
from tests.toys import arguments

pytestmark = pytest.mark.slow

# A line sets one key, and may go on with what both sides of the comparison need. A key of a group is tried under
# each class that takes it, unless its line chooses an option. A command other than train is named first.
CHANGES = {
    probes.learned: """
        seed=1
        trainer.steps=7
        trainer.epochs=2 trainer.epochs=1 trainer.steps=null data.path=mixed
        trainer.tokens=300 trainer.tokens=200 trainer.steps=null
        trainer.batch_size=5
        trainer.seq_len=12
        trainer.grad_clip=0.001
        trainer.ema_decay=0.5
        optimizer.spelling_lr_scale=0.5
        time_sampling.width=0.3
        model.dim=32
        model.layers=3
        model.heads=4
        model.ff_dim=24
        model.kv_heads=1
        model.head_dim=4
        model.tied_head=false model=tiny
        model.tied_head=true model=mnist
        model.norm_eps=0.1
        model.rope_theta=5
        model.rope_scaling={kind:linear,factor:2}
        model.rope_axes=2
        model.learned_positions=true model=mnist
        model.learned_positions=16 model=tiny
        model.norm=layer
        model.norm_gain=false
        model.norm_bias=true
        model.mlp=gelu
        model.embedding_std=0.5
        model.init_scale=2
        model.attention_every=2
        model.convolution_reach=1
        model.qk_norm=true model.qk_norm=false
        model.qkv_bias=true model.qkv_bias=false
        model.neighbour_init=true model.neighbour_init=false model.qkv_bias=true
        model.out_bias=true
        model.mlp_bias=true
        model.output_bias=true model.tied_head=false
        model.shift=true
        model.bands=2
        model.train_band=1
        model.train_embedding=false
        model.shared_conditioning=false
        model.shared_embedding=false
        task.reward=tests.config.probes.lowest
        task.group_size=3
        task.length=3
        task.beta=0.5
        task.chat=true
        task.draws=1
        task.block_size=2
        task.entropy_weight=0
        task.estimator.max_views=1
        task.estimator.draws=1
        task.estimator.exponent=3
        task.estimator.prompt_masking=0.9
        adapter.rank=2
        adapter.alpha=4
        optimizer.lr=0.1
        optimizer.weight_decay=0.5
        optimizer.betas=[0.5,0.5]
        optimizer.eps=0.1
        optimizer.momentum=0.5
        optimizer.nesterov=false
        optimizer.ns_steps=2
        optimizer.coefficients=polar_express
        optimizer.coefficients=[1.5,-0.5,0] optimizer=muon_adamw
        optimizer.scaling=original
        optimizer.adamw_lr_scale=2
        optimizer.decay_embedding=false
        optimizer.cautious=true
        lr_schedule.warmup_steps=3
        lr_schedule.floor=0.5
        lr_schedule.decay_fraction=0.9
        lr_schedule.decay_steps=2
        lr_schedule.decay_ratio=0.4
        lr_schedule.shape=linear
        objective.complementary=true
        objective.min_rate=0.4
        objective.anneal_steps=2
        objective.block_size=8
        masking.low=0.1
        masking.high=0.9
        masking.rate=0.3
        masking.power=3
        weighting.p=0.6
        weighting.steps=4
        tweaks.repeat_noise.seed=1
        tweaks.skip_end.end_id=32
        tweaks.truncate.probability=0.5
        curriculum.phases=[{after:2,batch_size:3}]
        data.path=other.txt data=files
        data.path=other_images data=mnist
        data.tokenizer=tokenizer.json data.path=mixed
        data.vocab_size=300
        data.mask_id=0
        data.dtype=uint8 data.path=ids.bin data.vocab_size=256 data.dtype=uint16
        data.text_field=body data.path=records.jsonl
        data.columns={text:body} data.path=records.jsonl
        data.config=second data.path=dataset
        data.split=extra data.path=dataset
        data.max_gb=1e-9 data.path=mixed
        data.allow_overlap=true data.path=mixed data.val_path=mixed_copy.txt
        data.named_sources=[code] data.path=mixed
        data.version=1 data.path=dataset
        data.separator='|' data.path=mixed
        data.sources={ignore:'code*'} data.path=mixed
        data.weights={code:1,web:9} data.path=mixed data.sources={code:'code*',web:'web*'}
        data.isolate_documents=true data.path=records.jsonl
        data.document_rows=true data.path=records.jsonl
        data.random_shift=true data.path=records.jsonl data.document_rows=true
        data.answer_tail=1 data.path=chat.json trainer.seq_len=48
        data.vary_tail=false data.path=chat.json trainer.seq_len=48 data.answer_tail=4
        data.pack_conversations=true data.path=chat.json trainer.seq_len=96 data.answer_tail=4
        data.bins=4
        data.classes=5
        data.label_dropout=0.9
        hardware.precision=bf16 hardware=cpu
        hardware.float8.skip=['*.down'] hardware=cpu hardware.precision=float8 hardware.float8.emulate=true
    """,
    probes.recorded: f"""
        run_dir=out/elsewhere
        start_step=2
        dry_run=true
        trainer.log_every=2
        trainer.eval_every=2
        trainer.eval_tokens=32
        trainer.eval_draws=1
        trainer.prompts=[a] trainer.sample_length=2
        trainer.sample_every=2 trainer.prompts=[a] trainer.sample_length=2
        trainer.sample_length=3 trainer.prompts=[a] trainer.sample_length=2
        trainer.samples_per_class=1 {IMAGES}
        save.every=2
        save.best=false trainer.eval_every=2
        save.dir=out/elsewhere
        data.val_path=other.txt data=files
        data.val_path=other_images data=mnist
        data.val_fraction=0.5
        data.val_split=extra data.path=dataset
        data.stage_dir=out/staged data.path=ids.bin data.dtype=uint16 data.vocab_size=257
        diagnostics.reconstruction.rates=[0.3]
        diagnostics.reconstruction.length=4
    """,
    probes.planned: """
        hardware.device=cpu hardware=a100
        hardware.processes=2 hardware=a100x4
        hardware.nodes=2 hardware=a100x4
        hardware.mesh.replicate=2 hardware=a100x4
        hardware.mesh.tensor=2 hardware=a100x4
        hardware.mesh.context=2 hardware=a100x4
        hardware.mesh.pipeline=2 hardware=a100x4
        hardware.async_tensor=true hardware=a100x4 hardware.mesh.tensor=2 hardware.compile=true
        hardware.float8.all_gather=true hardware=h100x8 hardware.precision=float8 model.ff_dim=32
        hardware.compile=true hardware=a100x4
        hardware.micro_batch_size=1 hardware=a100x4
        hardware.activation_checkpoint=full hardware=a100x4
        hardware.loss=cut hardware=a100x4
        hardware.attention=flex hardware=a100x4
        hardware.sdpa=math hardware=a100x4
        hardware.cuda_graphs=true hardware=a100
        hardware.defer_reduction=false hardware=a100x4
        hardware.accelerator=H100 hardware=a100x4
    """,
    probes.refusal(probes.planned): """
        hardware.mesh.shard=2 hardware=a100x4
        hardware.float8.emulate=true hardware=a100 hardware.precision=float8 model.ff_dim=32
    """,
    probes.deterministic: "hardware.deterministic=true hardware=cpu",
    probes.final_dtype: "save.dtype=bfloat16",
    probes.saving_threads: "save.background=false save.every=1",
    probes.hours: "planned_mfu=0.2 hardware=a100",
    probes.due: """
        diagnostics.memory.every=2
        diagnostics.profiler.every=2
    """,
    probes.drawn: """
        sampler.block_size=4
        sampler.temperature=0.1
        sampler.top_k=1
        sampler.top_p=0.1
        sampler.guidance=2
        sampler.eos_last=true
        sampler.stop_at_eos=true
        sampler.pace.steps=2 sampler=first_hitting
        sampler.pace.steps=2 sampler=ancestral
        sampler.pace.steps=2 sampler=remdm
        sampler.pace.cap=0.9
        sampler.pace.rescale=0.01 sampler.pace.cap=0.9
        sampler.pace.threshold=0.1
    """,
    probes.sampled: """
        sample checkpoint=other_model
        sample tokenizer=bytes checkpoint=bare_model
        sample precision=bf16 count=20
        sample attention=2
        sample prompt=a
        sample prompt_file=prompts.txt
        sample interactive=true
        sample chat=true prompt=a length=2 truncate=true
        sample system=b chat=true prompt=a length=2 checkpoint=other_model truncate=true
        sample gap=_ prompt=a_b
        sample length=2
        sample count=2
        sample seed=1
        sample batch_size=1 count=2
        sample output=out/b.jsonl
        sample gif=out/a.gif length=2
        sample labels=1 checkpoint=image_model output=out/a.png
        sample image=light.png image=dark.png erase=[0,0,1,1] checkpoint=image_model output=out/a.png
        sample erase=[0,0,2,2] image=dark.png erase=[0,0,1,1] checkpoint=image_model output=out/a.png
        sample zoom=2 checkpoint=image_model output=out/a.png
    """,
    probes.watched: "sample watch=false",
    probes.refusal(probes.sampled): """
        sample trust_code=true checkpoint=foreign_model
        sample device=cuda:99
        sample truncate=true prompt=aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa
    """,
    probes.evaluated: """
        evaluate checkpoint=other_model
        evaluate precision=bf16
        evaluate attention=2
        evaluate seed=1
        evaluate batch_size=1 seq_len=2
        evaluate output=out/b.json
        evaluate draws=2
        evaluate seq_len=2
    """,
    probes.refusal(probes.evaluated): """
        evaluate trust_code=true checkpoint=foreign_model
        evaluate device=cuda:99
    """,
    probes.exported: """
        export checkpoint=other_model
        export output=out/b
        export dtype=bfloat16
    """,
    probes.prepared: """
        prepare input=other.txt
        prepare output=out/b
        prepare tokenizer=tokenizer.json
        prepare text_field=body input=records.jsonl
        prepare separator='|'
        prepare columns={text:body} input=records.jsonl
        prepare config=second input=dataset
        prepare split=extra input=dataset
        prepare val_split=extra input=dataset
        prepare max_gb=1e-9
        prepare named_sources=[code]
        prepare sources={ignore:'code*'}
        prepare vocab_size=260 tokenizer=bpe
        prepare shard_tokens=100 input=records.jsonl
    """,
    probes.reported: """
        report sweep=other_sweep
        report output=out/b
        report baseline='optimizer=adamw'
        report metric=tokens
        report maximize=true
        report target=2.7
    """,
    probes.benched: """
        bench warmup=1
        bench timed=2
        bench output=out/a.json
    """,
}

# Keys and options whose effect another test shows.
TESTED_ELSEWHERE = {
    *[
        "init_from",
        "resume_from",
        "resume_optimizer",
        "allow_changes",
        "trainer.max_hours",
        "save.keep",
    ],  # checkpoint/test_resume.py
    # parallel/test_launch.py
    *["hardware.timeout"],
    # training/test_resolve.py: these are their group's default at another size, and the probes set the size
    *["model=sudoku", "recipe=speedrun"],
    # training/test_trainer.py
    *["trainer.max_skipped_steps"],
    # models/test_banded.py
    *["model.embedding_from"],
    # hub/test_uploads.py
    *["hub.repo_id", "hub.private", "hub.squash"],
    # hub/test_jobs.py
    *["jobs hub.repo_id", "jobs job.timeout", "jobs job.follow"],
    *[
        "jobs job.flavor",
        "jobs job.bucket",
        "jobs job.namespace",
        "jobs job.secrets",
        "jobs job.packages",
        "jobs job.image",
    ],  # config/test_effects.py
    *[
        "tracker=wandb",
        "name",
        "group",
        "tags",
        "tracker.wandb.project",
        "tracker.wandb.entity",
        "tracker.wandb.timeout",
        "tracker=tensorboard",
        "tracker=aim",
        "tracker.aim.repo",
    ],  # tracking/test_trackers.py
    *[
        "dashboard entity",
        "dashboard project",
        "dashboard name",
        "dashboard dry_run",
    ],  # tracking/test_dashboard.py
    # diagnostics/test_diagnostics.py
    *["diagnostics=memory", "diagnostics=profiler"],
    # sweeps/test_sweep.py
    *["grid=search"],
    # interop/
    *["export layout", "export merge", "export base"],
    # post_training/
    *["evaluate reward", "evaluate chat", "puzzles kind", "puzzles output", "puzzles count", "puzzles seed"],
    # test_evaluate.py
    *["evaluate samples", "evaluate length", "evaluate judge"],
}

# How a group's options are run, if not as a whole run.
RUN_BY = {
    "hardware": probes.planned,
    "sampler": probes.drawn,
    "grid": probes.swept,
}
_LOCAL_CORPUS = "data.path=mixed data.tokenizer=bytes data.vocab_size=300 data.mask_id=299"
_POST_TRAINING = "init_from=text_model data.path=pairs.jsonl trainer.seq_len=32"
_DISTILL = f"{_POST_TRAINING} task.length=4"
_GRPO = f"{_DISTILL} task.reward=tests.config.probes.highest task.group_size=2"
# What an option needs to run, or to show, at a tiny size.
NEEDS = {
    "model=mnist": IMAGES,
    "model=mnist_laptop": IMAGES,
    "model=smollm2_135m": "model.kv_heads=2",
    "model=seed_oss_36b": "model.kv_heads=2",
    "recipe=sft_36b": "data.path=chat.json trainer.seq_len=96 trainer.epochs=null init_from=text_model",
    "lr_schedule=torchdiff": "lr_schedule.decay_ratio=0.5",
    "objective=block": "objective.block_size=4",
    "tweaks=truncate": "tweaks.truncate.probability=1",
    "tweaks=skip_end": "data.path=records.jsonl",
    "data=mnist": IMAGES,
    "data=slm388": _LOCAL_CORPUS,
    "recipe=slm388": _LOCAL_CORPUS,
    "recipe=fineweb": f"{_LOCAL_CORPUS} trainer.tokens=null",
    "recipe=shakespeare": "data.path=mixed",
    "recipe=mnist": IMAGES,
    "recipe=mnist_laptop": IMAGES,
    "recipe=sft": "data.path=chat.json trainer.seq_len=48 trainer.epochs=null init_from=text_model",
    "recipe=adapt": "data.path=mixed init_from=text_model",
    "recipe=adapt_laptop": "data.path=mixed init_from=text_model",
    **dict.fromkeys(["task=grpo", "recipe=grpo"], _GRPO),
    **dict.fromkeys(["task=dpo", "recipe=dpo"], f"{_POST_TRAINING} trainer.epochs=null"),
    **dict.fromkeys(["task=distill", "recipe=distill"], _DISTILL),
    **{f"task/estimator={name}": f"task=grpo {_GRPO}" for name in keys.options("task/estimator")},
    "recipe=sudoku": "data.path=chat.json trainer.seq_len=48",
    "adapter=lora": "init_from=text_model",
    "sampler/cache=dual": "sampler.block_size=4",
    "sampler/cache=prefix": "sampler.block_size=4",
}
# Options that do what their group's default does, at least on some machine or for this model.
ALIKE = {
    "hardware=cpu",
    "hardware=mps",
    "hardware=gpu",
    "sampler=first_hitting",
    "sampler/cache=none",
    "recipe=demo",
}

LINES = [(probe, line.split()) for probe, text in CHANGES.items() for line in text.strip().splitlines()]
OPTIONS = [f"{group}={option}" for group in keys.groups() for option in keys.options(group)]


def split(words):
    """The key as TESTED_ELSEWHERE would name it, the word that sets it, and the rest."""
    command, (change, *given) = ([], words) if "=" in words[0] else (words[:1], words[1:])
    return " ".join([*command, change.partition("=")[0]]), change, given


def options_to_try(key, given):
    """The first of each class that has the key. No choice is needed for a key outside the groups."""
    found = {}
    for group in keys.groups():
        having = [
            option for each, options in keys.group_keys(group) if each.name == key for option in options
        ]
        if chosen := [word for word in given if word.startswith(f"{group}=") and having]:
            return chosen
        for option in having:
            found.setdefault(keys.read(f"{group}/{option}").target, f"{group}={option}")
    return list(found.values()) or [""]


def cases_of(probe, words):
    key, change, given = split(words)
    for option in options_to_try(key, given):
        both = (*option.split(), *NEEDS.get(option, "").split(), *given)
        yield pytest.param(probe, change, both, id=f"{key} {option}".strip())


CASES = [case for line in LINES for case in cases_of(*line)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("inputs"))
        probes.write_inputs()
    return folder


@pytest.fixture
def result(folder, monkeypatch):
    monkeypatch.chdir(folder)
    return remembered


@functools.cache
def remembered(probe, *words):
    return probe(list(words))


def test_no_key_is_without_a_check_and_no_check_without_its_key():
    grouped = {key.name for group in keys.groups() for key, _ in keys.group_keys(group)}
    declared = grouped | {
        f"{command} {key.name}".removeprefix("train ")
        for command in keys.commands()
        for key in keys.command_keys(command)
        if key.name not in grouped
    }
    links = {
        f"objective.{key.name}" for key in keys.read("objective/mdlm").keys.values() if "${" in key.default
    }
    checked = {split(words)[0] for _, words in LINES} | {name for name in TESTED_ELSEWHERE if "=" not in name}
    assert checked == declared - links  # the options of the linked groups stand for those
    assert {*NEEDS, *ALIKE, *(name for name in TESTED_ELSEWHERE if "=" in name)} <= set(OPTIONS)


@pytest.mark.parametrize("probe", CHANGES, ids=[text.split()[0] for text in CHANGES.values()])
def test_a_probe_repeats_itself(result, probe):
    """Or every key would seem to change it."""
    words = next(case.values[2] for case in CASES if case.values[0] is probe)
    assert probe(list(words)) == result(probe, *words)


@pytest.mark.parametrize(("probe", "change", "both"), CASES)
def test_a_key_changes_something(result, probe, change, both):
    assert result(probe, *both, change) != result(probe, *both)


@pytest.mark.parametrize("choice", [choice for choice in OPTIONS if choice not in TESTED_ELSEWHERE])
def test_an_option_runs_and_differs_from_the_default(result, choice):
    group = choice.partition("=")[0]
    probe, default = RUN_BY.get(group.split("/")[0], probes.recorded), keys.groups()[group].default
    needs = NEEDS.get(choice, "").split()
    its = result(probe, choice, *needs)
    if default != "null" and choice not in {*ALIKE, f"{group}={default}"}:
        lacking = (
            (f"{group}.", "task.") if group == "recipe" else f"{group}."
        )  # keys that the default may lack
        shared = [word for word in needs if not word.startswith(lacking)]
        if group == "model":  # every transformer has its keys
            shared = needs
        try:
            defaults = result(probe, f"{group}={default}", *shared)
        except UserError:
            defaults = "refused"  # which is a difference too
        assert its != defaults


def test_a_jobs_keys_reach_its_request(hub, said, monkeypatch):  # noqa: F811
    monkeypatch.setenv("MINE", "made up")
    monkeypatch.setattr(sys, "path", list(sys.path))
    typed = """job.flavor=cpu-upgrade job.bucket=me/kept job.namespace=team job.secrets=[MINE] job.packages=[einops]
        job.image=mine:1 dry_run=true"""
    monkeypatch.setattr(sys, "argv", ["jobs", *arguments(*typed.split())])
    with probes.without_peak_memory():
        jobs.main()
    line = said().splitlines()[-1]
    for asked in "flavor cpu-upgrade", "namespace team", "secrets MINE", "with einops", "image mine:1":
        assert f" --{asked} " in line
    assert " --volume hf://buckets/me/kept:" in line
