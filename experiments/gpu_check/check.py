"""Checks all that runs only on CUDA, with no network: make gpu-check

Each adapter is compared with its portable twin, short runs train and resume, and then each choice is timed.
`--rehearse` runs the same script at a toy size on the CPU, which shows only that the script itself works.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import speed
import torch

from mdlm.parallel import kernels
from mdlm.tracking import read_metrics


class Checks:
    def __init__(self, device: torch.device, folder: Path) -> None:
        self.device, self.folder, self.on_gpu = device, folder, device.type == "cuda"

    def all(self) -> dict[str, Callable[[], str]]:
        checks = {
            "cut-cross-entropy against the chunked loss": self.cut_loss,
            "flex attention against SDPA": self.flex_attention,
            "SDPA's kernels against the formula": self.sdpa,
            "CUDA graphs against eager layers": self.graphs,
            "training with the fast kernels and with their twins": self.training,
            "a resume from a background save": self.resume,
        }
        if not self.on_gpu:
            del checks["flex attention against SDPA"]  # it has no backward pass there
        if not self.on_gpu or torch.cuda.device_count() > 1:
            checks["two ranks against one"] = self.two_ranks
            checks["tensor, context and pipeline parallel against one rank"] = self.split
        if not self.on_gpu or torch.cuda.get_device_capability() >= (8, 9):
            checks["float8 against bf16"] = self.float8
        return checks

    def cut_loss(self) -> str:
        sizes = (257, 8192, 49_152) if self.on_gpu else (257,)
        errors = {size: kernels.cut_loss_error(self.device, torch.bfloat16, size) for size in sizes}
        by_size = ", ".join(f"{error:.2g} at {size:,} classes" for size, error in errors.items())
        if not all(error <= kernels.TOLERANCE for error in errors.values()):
            raise AssertionError(f"{by_size}; over {kernels.TOLERANCE}, a run uses the chunked loss instead")
        return f"relative difference {by_size}"

    def flex_attention(self) -> str:
        return _close(kernels.flex_error(self.device, torch.bfloat16), kernels.TOLERANCE)

    def sdpa(self) -> str:
        names = ("flash", "cudnn", "efficient") if self.on_gpu else ("flash",)
        errors = {name: kernels.sdpa_error(self.device, torch.bfloat16, name) for name in names}
        return "; ".join(f"{name}: {_close(error, kernels.TOLERANCE)}" for name, error in errors.items())

    def graphs(self) -> str:
        return _close(kernels.graphs_error(self.device), 1e-4)

    def training(self) -> str:
        fast = "hardware.loss=cut hardware.attention=flex hardware.compile=true" if self.on_gpu else ""
        twins = "hardware.loss=chunked hardware.attention=sdpa"
        bounds = [
            read_metrics(self._train(name, f"objective=block {keys}"))[-1]["val/nelbo"]
            for name, keys in (("fast", fast), ("twins", twins))
        ]
        return f"val/nelbo {bounds[0]:.4f} and {bounds[1]:.4f}; " + _close(
            abs(bounds[0] / bounds[1] - 1), 0.03
        )

    def resume(self) -> str:
        keys = "hardware.deterministic=true save.every=10 save.keep=9"
        first = self._train("unbroken", keys)
        second = self._train("resumed", f"{keys} resume_from={first}/checkpoints/step_00000010")
        if len({(run / "model/model.safetensors").read_bytes() for run in (first, second)}) > 1:
            raise AssertionError("the final weights differ")
        return "the same bytes"

    def two_ranks(self) -> str:
        """With background saves, and in bf16 with the cut kernel under FSDP."""
        verdicts = []
        for precision, tolerance in (("fp32", 1e-3), ("bf16", 0.02)):
            keys = f"hardware.precision={precision} save.every=10"
            runs = [self._train(f"{precision}-{n}", f"{keys} hardware.processes={n}") for n in (1, 2)]
            one, two = (read_metrics(run)[0]["train/grad_norm"] for run in runs)
            verdicts.append(f"{precision} gradient norm: {_close(abs(one / two - 1), tolerance)}")
        return "; ".join(verdicts)

    def split(self) -> str:
        keys = "objective=block model.layers=4"
        one, verdicts = read_metrics(self._train("unsplit", keys))[0]["train/grad_norm"], []
        meshes = [
            "tensor=2",
            "context=2",
            "pipeline=2",
            *["tensor=2 hardware.async_tensor=true"] * self.on_gpu,
        ]
        for number, mesh in enumerate(meshes):
            run = self._train(f"split-{number}", f"{keys} hardware.processes=2 hardware.mesh.{mesh}")
            verdicts.append(f"{mesh}: {_close(abs(read_metrics(run)[0]['train/grad_norm'] / one - 1), 0.02)}")
        return "; ".join(verdicts)

    def float8(self) -> str:
        float8 = f"float8 hardware.float8.emulate={not self.on_gpu}"
        runs = [self._train(f"in-{name[:4]}", f"hardware.precision={name}") for name in ("bf16", float8)]
        bounds = [read_metrics(run)[-1]["val/nelbo"] for run in runs]
        return (
            f"val/nelbo {bounds[0]:.4f} and {bounds[1]:.4f}; {_close(abs(bounds[0] / bounds[1] - 1), 0.03)}"
        )

    def _train(self, name: str, keys: str) -> Path:
        size = "trainer.steps=60" if self.on_gpu else "trainer.steps=12 trainer.batch_size=2"
        short = (
            "trainer.log_every=1 trainer.eval_tokens=4096 trainer.sample_length=8 lr_schedule.warmup_steps=5"
        )
        self._mdlm("train", f"{size} {short} {keys} hub.repo_id=null run_dir={self.folder / name}")
        return self.folder / name

    def _mdlm(self, command: str, keys: str) -> None:
        hardware = ["hardware=gpu" if self.on_gpu else "hardware=cpu"]
        line = [sys.executable, "-m", f"mdlm.{command}", *hardware, *keys.split()]
        done = subprocess.run(line, env=os.environ | {"HF_HUB_OFFLINE": "1"}, capture_output=True, text=True)
        if done.returncode:
            raise AssertionError(f"{' '.join(line)}\n{done.stderr[-3000:]}")


def _close(error: float, tolerance: float) -> str:
    if not error <= tolerance:
        raise AssertionError(f"relative difference {error:.2g}, over {tolerance}")
    return f"relative difference {error:.2g}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--only", choices=["checks", "speed"])
    parser.add_argument(
        "--peer", type=Path, default=Path(".peer"), help="the folder that TorchDiff is installed in"
    )
    options = parser.parse_args()
    rehearse = options.rehearse
    if not rehearse and not torch.cuda.is_available():
        print("There is no CUDA GPU here, so nothing was checked.")
        return 0
    print(
        "A rehearsal on the CPU: it says nothing about a GPU." if rehearse else torch.cuda.get_device_name()
    )
    failures = 0
    with tempfile.TemporaryDirectory() as folder:
        checks = Checks(torch.device("cpu" if rehearse else "cuda"), Path(folder)).all()
        for name, check in checks.items() if options.only != "speed" else ():
            start = time.monotonic()
            try:
                verdict = f"ok      {name}: {check()}"
            except Exception as error:  # go on, so that one run on a rented GPU shows every fault
                verdict, failures = f"FAILED  {name}: {type(error).__name__}: {error}", failures + 1
            print(f"{verdict} ({time.monotonic() - start:.0f} s)", flush=True)
        for line in speed.lines(Path(folder), options.peer, not rehearse) if options.only != "checks" else ():
            failures += "FAILED" in line
            print(line, flush=True)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
