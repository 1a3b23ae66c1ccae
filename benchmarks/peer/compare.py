"""Times a training step of mdlm beside TorchDiff 0.1.74's and a transformers masked LM's: make bench-peer

Each has its own process, and they take their steps in turns, so that a slow minute slows all of them. Together
they hold about 16 GiB; --against names fewer. docs/performance.md says how the models differ.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import contender
import torch

from mdlm.parallel import devices

WARMUP = 2


class Process:
    def __init__(self, name: str, options: argparse.Namespace, folder: str) -> None:
        environment = {
            "OMP_NUM_THREADS": str(options.threads),
            "CUDA_VISIBLE_DEVICES": "",
            "HF_HUB_OFFLINE": "1",
        }
        self.name, self.output = name, ""
        self.process = subprocess.Popen(
            [
                sys.executable,
                contender.__file__,
                name,
                str(options.rows),
                str(options.length),
                options.precision,
            ],
            env=os.environ | environment | {"PYTHONPATH": str(options.peer.resolve())},
            cwd=folder,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def ask(self, request: str) -> dict:
        print(request, file=self.process.stdin, flush=True)
        for line in self.process.stdout:
            if line.startswith(contender.ANSWER):
                return json.loads(line.removeprefix(contender.ANSWER))
            self.output += line
        sys.exit(f"{self.name} failed:\n{self.output}")


def measure(options: argparse.Namespace) -> dict:
    dtype = torch.bfloat16 if options.precision == "bf16" else torch.float32
    results, rates = {}, []
    with ExitStack() as stack:
        folder, processes = stack.enter_context(tempfile.TemporaryDirectory()), []
        for name in ["mdlm", *options.against]:
            processes.append(process := Process(name, options, folder))
            stack.callback(process.process.kill)
            for _ in range(WARMUP):
                process.ask("step")
            results[name] = {"tokens_per_s": []}
        for turn in range(1, options.turns + 1):
            for process in processes:
                rates.append(devices.peak_flops.__wrapped__(torch.device("cpu"), dtype))
                answers, result = [process.ask("step") for _ in range(options.steps)], results[process.name]
                speed = options.rows * options.length / statistics.median(a["seconds"] for a in answers)
                result["tokens_per_s"].append(round(speed, 1))
                result["peak_memory_bytes"] = answers[-1]["memory"]
                print(f"turn {turn}  {process.name:20}{speed:8,.0f} tokens/s", flush=True)
        for process in processes:
            results[process.name]["profile"] = process.ask("profile")
            del results[process.name]["profile"]["memory"]  # it now includes the profiler's own
    return {"matmul_flops": rates, "contenders": results}


def show(matmul_flops: list[float], contenders: dict) -> None:
    ours, best = contenders["mdlm"], max(matmul_flops)
    print(
        f"\nA large product ran at {min(matmul_flops) / 1e9:,.0f} to {best / 1e9:,.0f} GFLOP/s between the steps."
    )
    print(f"\n{'':20}tokens/s   GiB  of {best / 1e9:,.0f} GFLOP/s  mdlm's speed          mdlm's memory")
    for name, result in contenders.items():
        speeds, memory, profile = result["tokens_per_s"], result["peak_memory_bytes"], result["profile"]
        ratios = [a / b for a, b in zip(ours["tokens_per_s"], speeds, strict=True)]
        share = sum(profile["flops"].values()) / profile["seconds"] / best
        print(
            f"{name:20}{statistics.median(speeds):8,.0f}{memory / 2**30:6.2f}{share:16.0%}"
            f"  {statistics.median(ratios):.2f}× ({min(ratios):.2f} to {max(ratios):.2f})"
            f"  {ours['peak_memory_bytes'] / memory:.2f}×"
        )
    profile = ours["profile"]
    print(f"\nA step of mdlm's, {profile['seconds']:.2f} s:")
    for kind, seconds in profile["product_seconds"].items():
        print(
            f"{kind:20}{seconds / profile['seconds']:8.0%}{profile['flops'][kind] / seconds / 1e9:6.0f} GFLOP/s"
        )
    print(f"{'all else':20}{1 - sum(profile['product_seconds'].values()) / profile['seconds']:8.0%}")


def main() -> None:
    others = [name for name in contender.CONTENDERS if name != "mdlm"]
    native = "bf16" if devices.has_native_bf16(torch.device("cpu")) else "fp32"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", type=Path, required=True, help="the folder that TorchDiff is installed in")
    parser.add_argument("--against", nargs="*", choices=others, default=others)
    parser.add_argument("--rows", type=int, default=8)
    parser.add_argument("--length", type=int, default=512)
    parser.add_argument("--steps", type=int, default=1, help="timed steps in each turn")
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument(
        "--precision", choices=["bf16", "fp32"], default=native, help="of everyone's products"
    )
    parser.add_argument("--output", type=Path, help="a JSON file for the figures")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    print(
        f"{options.rows} × {options.length:,} tokens, vocabulary {contender.VOCABULARY:,}, "
        f"{options.threads} CPU threads, {options.precision} products"
    )
    results = measure(options)
    show(**results)
    if options.output:
        options.output.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
