"""Times each choice of kernel on a GPU, and TorchDiff beside them. Every line is a fresh process."""

import json
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

import torch

_COMMON = "masking=linear data.vocab_size=49152"
# For each size, the choices that are timed beside its defaults. The first size is the one with an MFU goal.
_CHOICES = {
    "model=base trainer.seq_len=2048 trainer.batch_size=32": [
        "hardware.sdpa=flash",
        "hardware.sdpa=cudnn",
        "hardware.sdpa=flash4",
        "hardware.loss=cut",
        "hardware.loss=chunked",
        "hardware.compile=false",
        "optimizer=adamw",
    ],
    "model=small trainer.seq_len=512 trainer.batch_size=8": [
        "hardware.cuda_graphs=true",
        "hardware.cuda_graphs=false",
        "hardware.precision=tf32",
        "hardware.precision=fp32",
    ],
}
_SHARDED = (
    "model=base trainer.seq_len=2048 trainer.batch_size=64 hardware.processes=2 hardware.micro_batch_size=8"
)
_PEER_FLAGS = """--mode bench --synthetic_bench --d 512 --layers_per_block 6 --num_heads 8 --head_dim 64
    --mlp_hidden_dim 1408 --diff_blocks_num 1 --canvas_size 0 --bench_warmup 3"""


def lines(folder: Path, peer: Path, on_gpu: bool) -> Iterator[str]:
    choices = (
        dict(_CHOICES) if on_gpu else {"model=tiny hardware.compile=false timed=1": ["hardware.sdpa=math"]}
    )
    if torch.cuda.device_count() > 1:
        choices[_SHARDED] = ["hardware.defer_reduction=false"]
    for size, options in choices.items():
        yield size
        for option in ["", *options]:
            if "flash4" in option and not find_spec("flash_attn"):
                yield f"  {option:32}not timed: install the flash4 extra"
            else:
                yield f"  {option or 'the defaults':32}{_ours(f'{size} {option}', folder, on_gpu)}"
    rows, length = (32, 2048) if on_gpu else (1, 16)
    size = f"model=small trainer.seq_len={length} trainer.batch_size={rows}"
    yield size
    yield f"  {'mdlm':32}{_ours(size if on_gpu else f'{size} hardware.compile=false warmup=0 timed=1', folder, on_gpu)}"
    yield f"  {'TorchDiff':32}{_theirs(rows, length, folder, peer, on_gpu)}"


def _ours(keys: str, folder: Path, on_gpu: bool) -> str:
    output, hardware = folder / "bench.json", "hardware=gpu" if on_gpu else "hardware=cpu"
    done = _python(["-m", "mdlm.bench", hardware, *f"{_COMMON} {keys}".split(), f"output={output}"], folder)
    if done.returncode:
        return _failure(done)
    result = json.loads(output.read_text())
    return (
        f"{result['tokens_per_s']:,.0f} tokens/s, MFU {result['mfu']:.1%}, "
        f"{result['peak_memory_bytes'] / 2**30:.1f} GiB, {result['loss']} loss, compiled: {result['compiled']}"
    )


def _theirs(rows: int, length: int, folder: Path, peer: Path, on_gpu: bool) -> str:
    if not (peer / "torchdiff").is_dir():
        return "not timed: run make .peer/torchdiff"
    flags = f"{_PEER_FLAGS} --batch_size {rows} --seq_len {length} --bench_steps {10 if on_gpu else 1}"
    done = _python(["-m", "torchdiff.train", *flags.split()], folder, PYTHONPATH=str(peer.resolve()))
    if done.returncode:
        return _failure(done)
    milliseconds = float(re.findall(r"Median Step Time:\s*([\d.]+)", done.stdout)[0])
    return f"{rows * length / milliseconds * 1000:,.0f} tokens/s"


def _python(arguments: list[str], folder: Path, **variables: str) -> subprocess.CompletedProcess:
    environment = os.environ | {"HF_HUB_OFFLINE": "1"} | variables
    return subprocess.run(
        [sys.executable, *arguments], cwd=folder, env=environment, capture_output=True, text=True
    )


def _failure(done: subprocess.CompletedProcess) -> str:
    return f"FAILED: {done.stderr.strip()[-600:]}"
