"""`mdlm jobs` against a Jobs service on the loopback interface, through the real client."""

import itertools
import json
import re
import shlex
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import numpy as np
import pytest
import yaml
from huggingface_hub import JobHardware

import mdlm
from benchmarks.jobs.rehearse import SCHEDULE
from mdlm import jobs
from mdlm.checkpoint.run_record import RunRecord
from mdlm.cloud import runner
from mdlm.cloud.job_spec import Machine, choose_machine
from mdlm.config.command import compose
from mdlm.config.overrides import TRAIN_LITERAL_KEYS
from mdlm.data.prepare import prepare
from mdlm.errors import UserError
from mdlm.training.dry_run import Peak
from tests.hub.loopback import DROP, DROP_ANSWER, TOKEN, Repo, contents_of
from tests.sweeps.commands import exit_status
from tests.toys import ROOT, arguments, environment, spec_of, train, weights_of

WANDB_KEY = "madeUpKeyForWandb0123456789"


@pytest.fixture
def submit(hub, said, monkeypatch):
    """Runs the command in this process. Gives its exit status and all that it printed."""
    monkeypatch.setattr("mdlm.training.dry_run.peak_memory", lambda *_: Peak(0, 0))  # tested with dry runs

    def run(*overrides, flags=()):
        said()
        return exit_status(jobs.main, [*flags, *arguments(*overrides)]), said()

    return run


def publish_corpus(hub):
    hub.repos["datasets", "me/corpus"] = repo = Repo()
    repo.commit({"web/0.bin": np.arange(300, dtype="u2").tobytes()})
    return ["data.path=hf://datasets/me/corpus", "data.vocab_size=300"]


def train_arguments(request):
    words = request["command"]
    return [word for word in words[words.index("python") + 2 :] if not word.startswith("--")]


@pytest.mark.slow
def test_the_request_holds_what_was_shown_and_the_printed_line_asks_for_the_same(hub, submit, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", WANDB_KEY)
    monkeypatch.setenv("HF_REPO_ID", "me/model")
    name = "it's $HOME, ${a} [é]"
    keys = [*publish_corpus(hub), "hardware=a100x4", "trainer.steps=900000", "tracker=wandb", f"name={name}"]
    status, planned = submit(*keys, "dry_run=true")
    assert status == 0 and not [request for request in hub.requests if not request.startswith("GET")]

    hub.faults = {"POST /api/jobs": [429, 500, DROP, DROP_ANSWER], "logs": [503], "commit": [502]}
    hub.script = [("RUNNING", ["one"]), ("COMPLETED", ["one", f"two {TOKEN} {WANDB_KEY}"])]
    status, printed = submit(*keys)
    assert status == 0 and len(hub.jobs) == 1 and not any(hub.faults.values())
    assert printed.count("\none\n") == printed.count("two *** ***\n") == 1
    request = hub.jobs[0]["request"]
    hours = request["timeoutSeconds"] / 3600
    assert request["flavor"] == "a100x4" and hours > 24
    assert f"timeout   {hours:.2f} hours" in printed and "$10.00 an hour" in printed
    assert f"at most ${10 * hours:.2f}" in printed
    assert request.pop("secrets") == {"HF_TOKEN": TOKEN, "WANDB_API_KEY": WANDB_KEY}
    bundle, corpus, bucket = request["volumes"]
    assert (corpus["source"], corpus["revision"]) == ("me/corpus", hub.repos["datasets", "me/corpus"].head)
    assert hub.buckets == {bucket["source"]: "private"}
    assert all(repo.private for repo in hub.repos.values())
    monkeypatch.delenv("HF_REPO_ID")
    config = compose("train", train_arguments(request), TRAIN_LITERAL_KEYS)
    assert (config["name"], config["hub"]["repo_id"]) == (name, "me/model")
    assert config["data"]["path"] == corpus["mountPath"] and config["data"]["stage_dir"]
    public = planned + printed + json.dumps(request)
    assert TOKEN not in public and WANDB_KEY not in public

    # The client would send the bundle's folder by Xet, so the copy that is on the Hub takes its place.
    line = shlex.split(planned.splitlines()[-1])
    local = next(word for word in line if word.endswith(f":{bundle['mountPath']}"))
    (source,) = Path(local.partition(":")[0]).iterdir()
    assert source.read_bytes() == hub.files(bundle["source"], "datasets")[f"{bundle['path']}/{source.name}"]
    line[line.index(local)] = "hf://datasets/{source}@{revision}/{path}:{mountPath}".format(**bundle)
    client = [sys.executable, "-m", "huggingface_hub.cli.hf", *line[1:4], "--detach", *line[4:]]
    subprocess.run(client, check=True, timeout=240)
    again = hub.jobs[1]["request"]
    assert again.pop("secrets") == {"HF_TOKEN": TOKEN, "WANDB_API_KEY": WANDB_KEY}
    assert again == request
    installed = {re.match(r"[\w-]*", word)[0] for word in request["command"]}
    assert {"torch", "hydra-core", "cut-cross-entropy"} <= installed and "pytest" not in installed
    with zipfile.ZipFile(source) as archive:
        assert archive.read("mdlm/jobs.py") == (ROOT / "mdlm/jobs.py").read_bytes()
        assert archive.read("mdlm/conf/train.yaml") == (ROOT / "conf/train.yaml").read_bytes()


@pytest.mark.slow
def test_the_exit_status_is_the_jobs_and_a_running_job_is_not_doubled(hub, submit):
    hub.script = [("SCHEDULING", [])] * 3 + [("RUNNING", []), ("ERROR", ["it broke"])]
    assert submit("run_dir=mine", "job.timeout=1d", "job.follow=false", "job.secrets=HF_TOKEN")[0] == 0
    status, printed = submit("run_dir=mine", "seed=1")
    assert status == 1 and "with other settings" in printed
    hub.faults = {"jobs/me/0$": [DROP, 503]}
    status, printed = submit("run_dir=mine")
    assert status == 1 and "Already running" in printed and "it broke" in printed and "as ERROR" in printed
    assert [job["request"]["timeoutSeconds"] for job in hub.jobs] == [86400]

    hub.script = [("CANCELED", [])]
    status, printed = submit("job.bucket=null")
    assert status == 1 and "Nothing will outlive this job" in printed


@pytest.mark.slow
def test_each_arm_is_a_job_with_places_of_its_own(hub, submit):
    keys = ["hub.repo_id=me/model", "run_dir=study", "hardware=a10g"]
    status, printed = submit(*keys, "trainer.batch_size=2,0", flags=["-m"])
    assert status == 1 and "batch_size=0" in printed and not hub.jobs
    assert submit(*keys, "seed=0,1", flags=["-m"])[0] == 0
    configs = [compose("train", train_arguments(job["request"]), TRAIN_LITERAL_KEYS) for job in hub.jobs]
    assert [(each["seed"], each["name"], each["group"]) for each in configs] == [
        (0, "seed=0", "study"),
        (1, "seed=1", "study"),
    ]
    assert len({config["hub"]["repo_id"] for config in configs}) == 2
    assert (
        len({word for job in hub.jobs for word in job["request"]["command"] if "--run=study/" in word}) == 2
    )
    assert {job["request"]["flavor"] for job in hub.jobs} == {"a10g-large"}
    assert not list(Path().glob("[ms]*"))


@pytest.mark.slow
def test_a_finished_or_changed_run_is_not_paid_for(hub, submit):
    train("run", "hub.repo_id=me/model")
    status, printed = submit("hub.repo_id=me/model")
    assert status == 0 and "holds this run's final model" in printed
    for origin in ("hub.repo_id=me/model", "resume_from=run"):
        status, printed = submit(origin, "optimizer.lr=0.5", "trainer.steps=8")
        assert status == 1 and "'allow_changes=[optimizer.lr]'" in printed and not hub.jobs


@pytest.mark.slow
def test_local_files_and_code_go_along(hub, submit, tmp_path, monkeypatch):
    Path("book, 1.txt").write_text("To be, or not to be. " * 100)
    Path("other.txt").write_text("That is the question. " * 100)
    prepare("other.txt", "shards", "bytes")
    Path("sine_helper.py").write_text("")
    Path("sine_schedule.py").write_text(f"import sine_helper\n{SCHEDULE}")
    for stray in (".env", "my_keys.py", "notes.txt"):
        Path(stray).write_text("KEY = 1")
    Path("myconf/masking").mkdir(parents=True)
    Path("myconf/masking/sine.yaml").write_text("_target_: sine_schedule.Sine")
    train("base", "trainer.steps=1")
    keys = ["data.path=shards/*/*.ds", f"data.val_path={tmp_path}/book, 1.txt", "init_from=base"]
    assert submit(*keys, "masking=sine", flags=["--config-dir", "myconf"])[0] == 0
    here = spec_of(*keys)
    weights = weights_of("base")

    request = hub.jobs[0]["request"]
    command = hub.mounted(request, tmp_path / "mounts")
    monkeypatch.chdir(*tmp_path.glob("mounts/me/mdlm-jobs/*"))
    there = spec_of(*(word for word in train_arguments(request) if word != "masking=sine"))
    assert not Path(there.config["data"]["val_path"]).is_absolute()
    assert there.corpus.fingerprint == here.corpus.fingerprint
    assert (there.init_checkpoint / "model.safetensors").read_bytes() == weights
    assert sorted(path.name for path in Path().iterdir()) == ["inputs", "source.zip"]
    with zipfile.ZipFile("source.zip") as archive:
        own = [name for name in archive.namelist() if not name.startswith("mdlm/")]
    assert own == ["__main__.py", "sine_helper.py", "sine_schedule.py"]

    # The job's own command, up to its config. benchmarks/jobs/rehearse.py lets it train.
    line = [sys.executable, *command[command.index("python") + 1 :], "--cfg=job"]
    done = subprocess.run(line, env=environment(PYTHONPATH=""), capture_output=True, text=True, timeout=240)
    assert yaml.safe_load(done.stdout)["masking"] == {"_target_": "sine_schedule.Sine"}, done.stderr


@pytest.mark.slow
def test_a_checkpoint_of_torchdiffs_goes_along_with_its_config(hub, submit, shared_data, tmp_path):
    old = shared_data / "torchdiff_checkpoint"
    keys = [*publish_corpus(hub)[:1], "data.vocab_size=96", "data.mask_id=95", "objective=mdlm"]
    sizes = ["model=torchdiff", "model.dim=32", "model.heads=3", "model.head_dim=16", "model.ff_dim=56"]
    assert submit(*keys, *sizes, f"resume_from={old}", "trainer.steps=2501")[0] == 0
    request = hub.jobs[0]["request"]
    hub.mounted(request, tmp_path / "mounts")
    (bundle,) = tmp_path.glob("mounts/me/mdlm-jobs/*")
    lm = mdlm.load(bundle / compose("train", train_arguments(request), TRAIN_LITERAL_KEYS)["resume_from"])
    assert (lm.origin["step"], lm.factorization.block_size) == (2500, 4)


def run_job(hub, program, seconds=600):
    """Run a job whose `mdlm train` is `program`, with its bucket mounted at bucket/."""
    start = "import sys, time, pathlib; run = pathlib.Path('runs/mine'); (run / 'model').mkdir(parents=True)"
    with zipfile.ZipFile(runner.SOURCE, "w") as archive:
        archive.writestr("mdlm/__init__.py", "")
        archive.writestr("mdlm/train.py", f"{start}; log = open(run / 'log', 'a', 1); {program}")
    hub.bucket_files.setdefault("me/runs", lambda: contents_of(Path("bucket")))
    places = ["--bundle=.", "--run=mine", f"--bucket={Path('bucket').absolute()}", "--bucket-id=me/runs"]
    return runner.main([*places, f"--stop-after={seconds}", "seed=1"])


@pytest.mark.slow
def test_the_runner_keeps_the_run_folder_and_completes_only_with_a_model(hub, said, tmp_path):
    assert run_job(hub, "time.sleep(600)", seconds=0) == runner.UNFINISHED
    draft = "(run / '.release').mkdir(); (run / '.release/weights').touch()"
    assert run_job(hub, f"print('first', file=log); {draft}; exit(3)") == 3
    assert run_job(hub, "print(*sys.argv[1:], file=log); (run / 'model/config.json').touch()") == 0
    stored = tmp_path / "bucket/mine"
    assert (stored / "log").read_text() == f"first\nseed=1 run_dir=runs/mine save.dir={stored}/checkpoints\n"
    assert (stored / "model/config.json").exists() and not (stored / ".release").exists()
    assert run_job(hub, "pass") == runner.UNFINISHED  # a longer run, which the earlier model does not finish


@pytest.mark.parametrize("arrives", [True, False])
@pytest.mark.slow
def test_a_job_ends_only_once_the_hub_lists_what_it_wrote_to_its_bucket(hub, said, arrives):
    Path("bucket/mine/model").mkdir(parents=True)
    Path("bucket/mine/model/config.json").write_text("old")
    looks = itertools.count()

    def sent():
        late = {} if arrives and next(looks) > 3 else {"mine/model/config.json": b"old"}
        return contents_of(Path("bucket")) | late

    hub.bucket_files["me/runs"] = sent
    wandb = "(run / 'wandb').mkdir(); (run / 'wandb/run.wandb').touch(); (run / 'wandb/debug.log').touch()"
    assert run_job(hub, f"(run / 'model/config.json').write_text('new'); {wandb}") == (0 if arrives else 1)
    assert not arrives or next(looks) == 5
    assert [file.name for file in Path("bucket/mine/wandb").iterdir()] == ["run.wandb"]


def test_a_dry_run_needs_no_token(hub, submit, monkeypatch):
    monkeypatch.delenv("HF_TOKEN")
    keys = ["optimizer=adamw", "optimizer._target_=torch.optim.RAdam", "hub.repo_id=me/model"]
    status, printed = submit(*keys, "dry_run=true")
    assert status == 0 and re.search("^hf jobs uv run .* hub.repo_id=me/model$", printed, re.MULTILINE)


@pytest.mark.slow
def test_a_public_bucket_and_a_token_that_would_expire_are_refused_before_renting(hub, submit, tmp_path):
    hub.buckets["me/open"] = "public"
    status, printed = submit("job.bucket=me/open")
    assert status == 1 and "me/open is public" in printed
    (tmp_path / "home").mkdir(exist_ok=True)
    login = f"[browser]\nhf_token = {TOKEN}\nexpires_at = {int(time.time()) + 2 * 86400}\n"
    (tmp_path / "home/stored_tokens").write_text(login)
    status, printed = submit("job.timeout=3d")
    assert status == 1 and "token expires in 48.0 hours" in printed and not hub.jobs


@pytest.mark.slow
def test_mistakes_are_refused_before_anything_is_sent(hub, submit, monkeypatch):
    monkeypatch.setenv("RATE", "0.1")
    mistakes = {
        f"{' '.join(publish_corpus(hub))} trainer.epochs=1": "Set job.timeout",
        "tracker=wandb": "WANDB_API_KEY",
        "optimizer.lr=${oc.env:RATE}": "job.secrets=[RATE]",
        f"+tracker.mine.api_key={WANDB_KEY}": "looks like a secret",
        f"name={TOKEN}": "holds a token",
        "data.path=hf://datasets/me/corpos dry_run=true": "HTTP 404: Repository not found). Check the name",
        "job.timeout=1h30m": "one number and its unit",
        "job.secrets=UNSET": "one is not set",
        "run_dir=local": "add resume_from=local",
    }
    Path("local").mkdir()
    RunRecord(has_saved=True).write(Path("local"))
    for keys, message in mistakes.items():
        status, printed = submit(*keys.split())
        assert status == 1 and message in printed, keys
        assert TOKEN not in printed and WANDB_KEY not in printed
    assert not [request for request in hub.requests if not request.startswith("GET")]
    monkeypatch.setenv("HF_TOKEN", "hf_madeUpAndExpired")
    status, printed = submit()
    assert status == 1 and "HTTP 401" in printed and not hub.jobs


@pytest.mark.slow
def test_a_machine_that_is_not_on_offer_is_refused_without_waiting_for_torch(hub):
    line = [sys.executable, "-X", "importtime", "-m", "mdlm.jobs", "hardware=h100"]
    done = subprocess.run(line, env=environment(), capture_output=True, text=True, timeout=240)
    assert "error: Jobs offers no 1 × H100" in done.stderr
    assert not re.search(r"\| +torch$", done.stderr, re.MULTILINE)


@pytest.mark.slow
def test_a_class_of_a_package_that_the_job_would_lack_is_refused(hub, submit):
    Path("open_schedule.py").write_text(f"{SCHEDULE}\n    def __init__(self, more): pass")
    keys = ["masking._target_=open_schedule.Sine", "+masking.more._target_=hypothesis.settings"]
    status, printed = submit(*keys)
    assert status == 1 and "hypothesis==VERSION" in printed and not hub.jobs
    assert submit(*keys, "job.packages=[Hypothesis]")[0] == 0


def test_presets_find_their_flavours_in_the_clients_list():
    offers = [Machine(flavor.value) for flavor in JobHardware]

    def flavor(preset, named=None):
        hardware = yaml.safe_load((ROOT / f"conf/hardware/{preset}.yaml").read_text())
        return choose_machine(hardware, named, offers).flavor

    expected = {"a10g": "a10g-large", "a100": "a100-large", "rtx6000": "rtx-pro-6000", "cpu2": "cpu-upgrade"}
    for preset in [*expected, "a100x4", "a100x8", "h200"]:
        assert flavor(preset) == expected.get(preset, preset)
    mistakes = {
        ("h100",): "offers no 1 × H100",
        ("auto",): "Say which machine",
        ("a100x64",): "one machine",
        ("a10g", "a100x4"): "Make them agree",
        ("auto", "h200x5"): "Did you mean h200x",
        ("auto", "a100"): "Choose from: a100-large",
    }
    for asked, message in mistakes.items():
        with pytest.raises(UserError, match=message):
            flavor(*asked)
