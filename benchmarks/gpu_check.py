"""Check the CUDA code on a GPU, with no network and within a time limit: make gpu-check

It times mdlm beside TorchDiff, then trains each CUDA path and compares it with float32 on the CPU, and spends what time
is left on other kernels' speed. Every check has its own process, so a failure or a hang costs only that check.
"""

import argparse
import functools
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import torch

from benchmarks import gpu_speed
from benchmarks.cuda_cases import (
    CASES,
    FINE_TUNINGS,
    FLOAT8,
    ROOT,
    USES,
    Case,
    check_no_fallback,
    fine_tuning_command,
    run,
    write_inputs,
)
from mdlm.loss.cut import has_exact_kernel
from mdlm.tracking import read_metrics

SECONDS_TO_TIME, SECONDS_TO_TRAIN = 150, 180  # at most, for one process
ON_THE_CPU = "hardware=cpu hardware.precision=fp32 hardware.compile=false"
TOLERANCES = {"bf16": 0.02, "float8": 0.1}  # relative; they keep 8 and 4 significant bits

Check = Callable[[], str]


class GpuCheck:
    def __init__(self, folder: Path, peer: Path, minutes: float) -> None:
        self.folder, self.peer = folder, peer
        self.deadline = time.monotonic() + 60 * minutes
        self.speeds: dict[str, dict] = {}

    def headline_speeds(self) -> dict[str, Check]:
        return {gpu_speed.SMALL: functools.partial(self.speed, gpu_speed.SMALL), "TorchDiff": self.torchdiff}

    def paths(self) -> dict[str, Check]:
        cases = [*CASES, Case("cut_loss", "hardware=gpu hardware.loss=cut")]
        checks: dict[str, Check] = {case.name: functools.partial(self.against_cpu, case) for case in cases}
        checks["resume"] = self.resume
        return checks | {case.name: functools.partial(self.fine_tune, case) for case in FINE_TUNINGS}

    def other_speeds(self) -> dict[str, Check]:
        choices = [gpu_speed.BASE, *gpu_speed.CHOICES]
        if has_exact_kernel():
            choices.insert(1, f"{gpu_speed.BASE} hardware.loss=chunked")
        if find_spec("flash_attn"):
            choices.append(f"{gpu_speed.BASE} hardware.sdpa=flash4")
        return {keys: functools.partial(self.speed, keys) for keys in choices}

    def speed(self, keys: str) -> str:
        self.speeds[keys] = gpu_speed.time_mdlm(keys, self.folder, self.seconds(SECONDS_TO_TIME))
        return gpu_speed.describe(self.speeds[keys])

    def torchdiff(self) -> str:
        if not (self.peer / "torchdiff").is_dir():
            raise Skipped("where there is a network, run: make gpu-check")
        theirs = gpu_speed.time_torchdiff(32, 2048, self.peer, self.folder, self.seconds(SECONDS_TO_TIME))
        verdict = f"{theirs:,.0f} tokens/s"
        if ours := self.speeds.get(gpu_speed.SMALL):
            ratio = ours["tokens_per_s"] / theirs
            verdict += f"; mdlm is {ratio:.2f} times as fast"
            if ours["mfu"]:
                verdict += f"; MFU {ours['mfu'] / ratio:.1%}, for the arithmetic that mdlm counts"
        return verdict

    def against_cpu(self, case: Case) -> str:
        """Weights, data and noise are drawn on the host, so both runs take the same steps."""
        is_float8 = FLOAT8 in case.hardware
        if case.gpus > torch.cuda.device_count():
            raise Skipped(f"it needs {case.gpus} GPUs")
        if is_float8 and torch.cuda.get_device_capability() < (8, 9):
            raise Skipped("this GPU has no float8")
        if "loss=cut" in case.hardware and not has_exact_kernel():
            raise Skipped("no exact cut-cross-entropy is installed")
        ours = self.train(case.name, case.keys())
        reference = self.train(f"{case.name}_cpu", case.keys(ON_THE_CPU))
        verdict = compare(ours, reference, TOLERANCES["float8" if is_float8 else "bf16"])
        if case.name == "block":
            for command in USES.values():
                self.python([*command.split(), "device=cuda"])
            verdict += "; sample and evaluate ran"
        return verdict

    def fine_tune(self, case: Case) -> str:
        if case.gpus > torch.cuda.device_count():
            raise Skipped(f"it needs {case.gpus} GPUs")
        self.python(fine_tuning_command(case))
        return "ran"

    def resume(self) -> str:
        keys = Case("resume", "hardware=gpu hardware.deterministic=true save.every=3").keys()
        first = self.train("unbroken", keys)
        second = self.train("resumed", [*keys, f"resume_from={first}/checkpoints/step_00000003"])
        if len({(folder / "model/model.safetensors").read_bytes() for folder in (first, second)}) > 1:
            raise AssertionError("the final weights differ")
        return "the same weights, bit for bit"

    def train(self, name: str, keys: list[str]) -> Path:
        self.python(["-m", "mdlm.train", *keys, "trainer.log_every=1", f"run_dir={name}"])
        return self.folder / name

    def python(self, arguments: list[str]) -> None:
        variables = {"OMP_NUM_THREADS": "2", "TORCHINDUCTOR_COMPILE_THREADS": "2"}
        check_no_fallback(
            run([sys.executable, *arguments], self.folder, self.seconds(SECONDS_TO_TRAIN), **variables)
        )

    def seconds(self, most: float) -> float:
        if (left := self.deadline - time.monotonic()) < 10:
            raise Skipped("the time is up; raise --minutes")
        return min(most, left)


class Skipped(Exception):
    """A check that cannot run here."""


def compare(run_dir: Path, reference_dir: Path, tolerance: float) -> str:
    ours, reference = list(read_metrics(run_dir)), list(read_metrics(reference_dir))
    differences = {}
    for name, index in (("train/loss", 0), ("train/grad_norm", 0), ("train/loss", -1), ("val/nelbo", -1)):
        differences[f"{name} at step {ours[index]['step']}"] = abs(
            ours[index][name] / reference[index][name] - 1
        )
    verdict = "relative to the CPU, " + ", ".join(
        f"{name} {value:.1e}" for name, value in differences.items()
    )
    if not all(value <= tolerance for value in differences.values()):
        raise AssertionError(f"{verdict}; the limit is {tolerance}")
    return verdict


def report(name: str, check: Check) -> dict[str, str]:
    start = time.monotonic()
    try:
        status, verdict = "ok", check()
    except Skipped as reason:
        status, verdict = "skipped", str(reason)
    except Exception as error:  # go on, so that one run on a rented GPU shows every fault
        status, verdict = "FAILED", f"{type(error).__name__}: {error}"
    print(f"{status:8}{name}: {verdict} ({time.monotonic() - start:.0f} s)", flush=True)
    return {"name": name, "status": status, "verdict": verdict}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["checks", "speed"])
    parser.add_argument("--minutes", type=float, default=9, help="the time limit")
    parser.add_argument("--peer", type=Path, default=ROOT / ".peer", help="where TorchDiff is installed")
    parser.add_argument("--output", type=Path, help="a JSON file for the results")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        print("There is no CUDA GPU here, so nothing was checked.")
        return 0
    print(
        f"{torch.cuda.device_count()} × {torch.cuda.get_device_name()}, torch {torch.__version__}", flush=True
    )
    results: list[dict[str, str]] = []
    with tempfile.TemporaryDirectory() as folder:
        write_inputs(Path(folder))
        gpu = GpuCheck(Path(folder), options.peer, options.minutes)
        # Compiling keeps a core busy and leaves the GPU idle, so paths run side by side. Timings run alone.
        side_by_side = min(max(1, (os.cpu_count() or 1) // 2), 8)
        stages = [
            ("speed", gpu.headline_speeds(), 1),
            ("checks", gpu.paths(), side_by_side),
            ("speed", gpu.other_speeds(), 1),
        ]
        for kind, checks, workers in stages:
            if options.only in (None, kind):
                with ThreadPoolExecutor(workers) as pool:
                    results += pool.map(report, checks, checks.values())
            if options.output:
                options.output.write_text(json.dumps(results, indent=2) + "\n")
    return 1 if any(result["status"] == "FAILED" for result in results) else 0


if __name__ == "__main__":
    sys.exit(main())
