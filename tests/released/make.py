"""Writes what a user of this release would have stored: python -m tests.released.make tests/released/NAME"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import mdlm
from mdlm.tracking import read_metrics
from tests.hub import loopback

TINY = """model.dim=8 model.layers=2 model.heads=2 model.ff_dim=8 trainer.seq_len=32 trainer.batch_size=4
    trainer.log_every=1 trainer.eval_tokens=64 trainer.eval_draws=1 trainer.prompts=[] optimizer.lr=0.002
    lr_schedule=constant lr_schedule.warmup_steps=2 hardware=cpu hardware.precision=fp32""".split()  # noqa: SIM905
RUN = [*TINY, "data.path=shards", "optimizer=normuon_adamw", "trainer.ema_decay=0.5"]
CURVES = [
    "objective=mdlm optimizer=muon_adamw",
    "objective=block objective.block_size=4 optimizer=adamw",
    "objective=autoregressive optimizer=normuon_adamw",
    "data.path=chat trainer.seq_len=64 data.answer_tail=4",
]
IDS = [[*b"To be, or not"]]


def command(*words, **variables):
    subprocess.run([sys.executable, "-m", "mdlm", *words], check=True, env=os.environ | variables)


def curve_keys(curve):
    keys = ["recipe=shakespeare", *TINY, "trainer.steps=25", *curve.split()]
    return list({key.partition("=")[0]: key for key in keys}.values())


def store():
    Path("corpus").mkdir()
    Path("corpus/text.txt").write_text("".join(f"{n} and {n} make {2 * n}.\n" for n in range(60)))
    Path("chat.json").write_text(
        json.dumps([{"instruction": f"{n}+1?", "output": f"{n + 1}"} for n in range(20)])
    )
    command("prepare", "input=corpus", "output=shards", "tokenizer=bytes")
    command("prepare", "input=chat.json", "output=chat", "tokenizer=bytes")
    split = ["hardware.processes=2", "hardware.mesh.tensor=2"]  # so that a rank has several files
    with loopback.serving() as hub, tempfile.TemporaryDirectory() as home:
        keys = [*RUN, *split, "trainer.steps=2", "run_dir=run", "hub.repo_id=me/model"]
        command("train", *keys, **loopback.variables(hub, Path(home)))
        for name, content in hub.files("me/model").items():
            Path("hub", name).parent.mkdir(parents=True, exist_ok=True)
            Path("hub", name).write_bytes(content)
    command("export", "checkpoint=run", "output=export", "dtype=float32")
    command("train", "-m", *TINY, "data.path=shards", "trainer.steps=1", "seed=0,1", "run_dir=sweep")
    for heavy in [*Path("sweep").glob("*/checkpoints"), *Path("sweep").glob("*/model")]:
        shutil.rmtree(heavy)

    def losses(*keys):
        command("train", *keys, "run_dir=scratch")
        found = [record["train/loss"] for record in read_metrics(Path("scratch"))]
        shutil.rmtree("scratch")
        return found

    expected = {
        "logits": mdlm.load("run").logits(IDS)[0, :, 32:40].tolist(),
        "losses": losses(*RUN, "trainer.steps=5"),  # of an unbroken run
        "curves": {curve: losses(*curve_keys(curve)) for curve in CURVES},
    }
    Path("expected.json").write_text(json.dumps(expected, indent=1) + "\n")
    for pattern in (
        "*.png",
        ".saved_in",
        "multirun.yaml",
        ".gitattributes",
    ):  # large, or of this machine alone
        for file in list(Path().rglob(pattern)):
            file.unlink()


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    os.environ.pop("HF_REPO_ID", None)
    os.chdir(sys.argv[1])
    store()
