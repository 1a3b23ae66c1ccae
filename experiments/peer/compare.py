"""Times a training step of mdlm and of TorchDiff 0.1.44 in turns, each in a fresh process: make bench-peer"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from mdlm.parallel.devices import has_native_bf16

VOCABULARY, WARMUP = 49_152, 3
DIFFERENCES = """\
Both: width 512, 6 layers, 8 heads, MLP 1,408, a tied head, Muon + AdamW, clipping, float32 weights.
TorchDiff's layers also hold AdaLN time conditioning (54.4M parameters against 44.4M; it runs once a row, not
once a token) and two small extra heads. It forms logits at every position, runs Newton-Schulz in float32, and
never compiles on a CPU. mdlm forms logits at masked positions, runs Newton-Schulz in the precision of its other
products, and compiles its layers; compile time is in the untimed steps."""
# No flag turns TorchDiff's bf16 off, and a processor that has to emulate bf16 is ten times slower in it.
WITHOUT_AUTOCAST = """
import functools, runpy, torch
torch.autocast = functools.partial(torch.autocast, enabled=False)
runpy.run_module("torchdiff.train", run_name="__main__")"""


def run(command: list[str], environment: dict[str, str], folder: str) -> tuple[str, int]:
    """The command's output, and its peak resident memory in bytes as the kernel counts it."""
    process = subprocess.Popen(
        command,
        env=os.environ | environment,
        cwd=folder,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert process.stdout
    output = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{' '.join(command)} failed:\n{output}")
    return output, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def time_mdlm(options: argparse.Namespace, environment: dict[str, str], folder: str) -> tuple[float, int]:
    keys = f"""model=small hardware=cpu hardware.precision={options.precision} data.vocab_size={VOCABULARY}
        output=bench.json
        trainer.batch_size={options.rows} trainer.seq_len={options.length} warmup={WARMUP} timed={options.steps}"""
    _, memory = run([sys.executable, "-m", "mdlm.bench", *keys.split()], environment, folder)
    return json.loads(Path(folder, "bench.json").read_text())["tokens_per_s"], memory


def time_torchdiff(
    options: argparse.Namespace, environment: dict[str, str], folder: str
) -> tuple[float, int]:
    flags = f"""--mode bench --synthetic_bench --no_compile --d 512 --layers_per_block 6 --num_heads 8
        --head_dim 64 --mlp_hidden_dim 1408 --diff_blocks_num 1 --canvas_size 0 --batch_size {options.rows}
        --seq_len {options.length} --bench_warmup {WARMUP} --bench_steps {options.steps}"""
    environment = environment | {"PYTHONPATH": str(options.peer.resolve())}
    start = ["-m", "torchdiff.train"] if options.precision == "bf16" else ["-c", WITHOUT_AUTOCAST]
    output, memory = run([sys.executable, *start, *flags.split()], environment, folder)
    milliseconds = float(re.findall(r"Median Step Time:\s*([\d.]+)", output)[0])
    return options.rows * options.length / milliseconds * 1000, memory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", type=Path, required=True, help="the folder that TorchDiff is installed in")
    parser.add_argument("--rows", type=int, default=8)
    parser.add_argument("--length", type=int, default=512)
    parser.add_argument("--steps", type=int, default=5, help="timed steps in each turn")
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    native = "bf16" if has_native_bf16(torch.device("cpu")) else "fp32"
    parser.add_argument(
        "--precision", choices=["bf16", "fp32"], default=native, help="of both sides' products"
    )
    options = parser.parse_args()
    environment = {"OMP_NUM_THREADS": str(options.threads), "CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"}

    print(
        f"{options.rows} × {options.length} tokens, vocabulary {VOCABULARY:,}, {options.threads} CPU threads, "
        f"{options.precision} products"
    )
    print(DIFFERENCES, end="\n\n")
    speed_ratios, memory_ratios = [], []
    for turn in range(1, options.turns + 1):
        with tempfile.TemporaryDirectory() as folder:
            ours, theirs = (
                time_mdlm(options, environment, folder),
                time_torchdiff(options, environment, folder),
            )
        for name, (speed, memory) in (("mdlm", ours), ("TorchDiff", theirs)):
            print(f"turn {turn}  {name:10}{speed:8,.0f} tokens/s  {memory / 2**30:5.2f} GiB", flush=True)
        speed_ratios.append(ours[0] / theirs[0])
        memory_ratios.append(ours[1] / theirs[1])
    for name, ratios in (("tokens/s", speed_ratios), ("peak memory", memory_ratios)):
        print(
            f"{name}: {statistics.median(ratios):.2f}× TorchDiff's ({min(ratios):.2f} to {max(ratios):.2f})"
        )


if __name__ == "__main__":
    main()
