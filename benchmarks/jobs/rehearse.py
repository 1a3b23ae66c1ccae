"""Submit jobs to a service on the loopback interface, and run their commands here as a rented machine would.

  python -m benchmarks.jobs.rehearse

Each command runs the source that was sent, in a new, empty home folder. Folders stand in for the volumes. If uv is on
the PATH, it installs the job's requirements; if not, this interpreter's packages are used. Of the environment, only the
UV_* and certificate variables are passed on. UV_FIND_LINKS can point uv at a CPU build of torch.
It writes results.json.
"""

import importlib.metadata
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

from tests.hub import loopback

ROOT = Path(__file__).resolve().parents[2]
UV = shutil.which("uv")
STEPS = 160
KEYS = f"""hardware=cpu2 hardware.compile=false hardware.precision=fp32 model.dim=32 model.layers=2 model.heads=2
    model.ff_dim=64 trainer.seq_len=32 trainer.batch_size=8 trainer.steps={STEPS} trainer.eval_every=40
    trainer.eval_tokens=1024 trainer.prompts=[] save.every=20 data.tokenizer=bytes masking=sine --config-dir myconf"""
PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
SCHEDULE = """import numpy as np
from mdlm.diffusion import Schedule

class Sine(Schedule):
    def rate(self, t):
        return np.sin(np.pi / 2 * t)

    def slope(self, t):
        return np.pi / 2 * np.cos(np.pi / 2 * t)
"""


class Rehearsal:
    def __init__(self, hub: loopback.Hub, folder: Path) -> None:
        self.hub = hub
        self.folder = folder
        self.laptop = folder / "laptop"
        (self.laptop / "myconf/masking").mkdir(parents=True)
        (self.laptop / "myconf/masking/sine.yaml").write_text("_target_: mine.Sine")
        (self.laptop / "mine.py").write_text(SCHEDULE)
        text = (ROOT / "mdlm/assets/tinyshakespeare.txt").read_bytes()[:200_000]
        (self.laptop / "book.txt").write_bytes(text)
        self.mdlm("prepare", "input=book.txt", "output=shards", "tokenizer=bytes").check_returncode()
        shards = self.laptop / "shards"
        hub.repos["datasets", "me/corpus"] = corpus = loopback.Repo()
        corpus.commit(
            {file.relative_to(shards).as_posix(): file.read_bytes() for file in shards.rglob("[!.]*.*")}
        )
        self.printed = ""

    def mdlm(self, *words: str) -> subprocess.CompletedProcess[str]:
        ours = {"PYTHONPATH": str(ROOT), "MDLM_CACHE": str(self.folder / "cache"), "HF_REPO_ID": ""}
        env = os.environ | loopback.variables(self.hub, self.folder / "home") | ours
        line = [sys.executable, "-m", "mdlm", *words]
        return subprocess.run(line, cwd=self.laptop, env=env, **PIPES)

    def job(self, *keys: str, stop_at: int | None = None) -> dict[str, object]:
        """Run `mdlm jobs` to its end, while a thread plays the rented machine."""
        self.hub.script = [("RUNNING", [])]
        self.hub.faults["GET /api/jobs/me/"] = [
            lambda: threading.Thread(target=self._machine, args=[stop_at]).start()
        ]
        done = self.mdlm(
            "jobs", "data.path=hf://datasets/me/corpus", "hub.repo_id=me/model", *keys, *KEYS.split()
        )
        print(done.stdout, flush=True)
        self.printed += done.stdout
        start = re.search(r"continuing from \S+step_0*(\d+)", done.stdout)
        index = json.loads(self.hub.files("me/model")["run/index.json"])
        return {
            "exit_status": done.returncode,
            "continued_from": int(start[1]) if start else 0,
            "downloaded_from_the_repo": "Downloading step" in done.stdout,
            "newest_in_the_repo": max(map(int, index["checkpoints"])),
            "model_in_the_repo": index["model_step"],
        }

    def _machine(self, stop_at: int | None) -> None:
        job = self.hub.jobs[-1]
        lines = []
        status = None
        job["script"] = [("RUNNING", lines)]
        try:
            request = job["request"]
            home = tempfile.mkdtemp(dir=self.folder)
            env = {name: value for name, value in os.environ.items() if re.match("UV_|SSL_CERT_|OMP_", name)}
            env |= {
                "HOME": home,
                "PATH": "/usr/bin:/bin",
                "UV_CACHE_DIR": str(self.folder / "uv"),
                "UV_PYTHON": os.path.realpath(sys.executable),  # the bare interpreter, not this environment
                "HF_ENDPOINT": self.hub.url,
                "HF_HUB_DISABLE_XET": "1",
                **request["environment"],
                **request["secrets"],
            }
            command = self.hub.mounted(request, self.folder / "volumes")
            command = [UV, *command[1:]] if UV else [sys.executable, *command[command.index("python") + 1 :]]
            with subprocess.Popen(command, cwd=home, env=env, **PIPES) as process:
                for line in process.stdout:
                    lines.append(line.rstrip("\n"))
                    if stop_at and re.match(rf"\s*step\s+{stop_at}\b", line):
                        process.terminate()
            status = process.returncode
        finally:
            job["script"] = [("COMPLETED" if status == 0 else "ERROR", lines)]


def main() -> None:
    with loopback.serving() as hub, tempfile.TemporaryDirectory() as folder:
        rehearsal = Rehearsal(hub, Path(folder))
        hub.faults["models/me/model/commit"] = [429, 503, loopback.DROP]
        jobs = {
            "stopped by SIGTERM": rehearsal.job(stop_at=40),
            "resubmitted, and stopped again": rehearsal.job(stop_at=80),
            "resubmitted without the bucket": rehearsal.job("job.bucket=null"),
        }
        rehearsal.mdlm("train", "data.path=shards", "run_dir=unbroken", *KEYS.split()).check_returncode()
        repo, unbroken = hub.files("me/model"), rehearsal.laptop / "unbroken"
        records = [json.loads(line) for line in repo["run/metrics.jsonl"].splitlines()]
        bucket = [
            file.read_bytes() for file in Path(folder).glob("volumes/me/mdlm-runs/**/*") if file.is_file()
        ]
        public = [json.dumps(job["request"] | {"secrets": None}).encode() for job in hub.jobs]
        seen = b"".join([rehearsal.printed.encode(), *repo.values(), *bucket, *public])
        results = {
            "jobs": jobs,
            "logged_steps": [record["step"] for record in records],
            "val_nelbo": {
                record["step"]: round(record["val/nelbo"], 4) for record in records if "val/nelbo" in record
            },
            "same_bytes_as_an_unbroken_run": repo["model.safetensors"]
            == (unbroken / "model/model.safetensors").read_bytes(),
            "token_seen": loopback.TOKEN.encode() in seen,
            "installed_by_uv": bool(UV),
            "versions_in_the_job": json.loads(repo["run/run.json"])["starts"][-1]["versions"],
            "huggingface_hub": importlib.metadata.version("huggingface_hub"),
        }
    Path(__file__).with_name("results.json").write_text(text := json.dumps(results, indent=2) + "\n")
    print(text)


if __name__ == "__main__":
    main()
