"""What a device can do: its memory, its arithmetic rate, and whether bf16 pays on it."""

import ctypes
import functools
import os
import resource
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

GIB = 2**30


@dataclass(frozen=True)
class Accelerator:
    memory: float  # bytes
    flops: float  # dense bf16, from the maker's data sheet
    float8: bool = True


# Matched against the device's name in this order.
ACCELERATORS = {
    "A100": Accelerator(80 * GIB, 312e12, float8=False),
    "A100 40GB": Accelerator(40 * GIB, 312e12, float8=False),
    "A10G": Accelerator(22.5 * GIB, 70e12, float8=False),
    "H100 PCIe": Accelerator(80 * GIB, 756e12),
    "H100 NVL": Accelerator(93 * GIB, 835e12),
    "H100": Accelerator(80 * GIB, 989e12),
    "H200 NVL": Accelerator(140 * GIB, 835e12),
    "H200": Accelerator(140 * GIB, 989e12),
    "L40S": Accelerator(45 * GIB, 362e12),
    "RTX PRO 6000": Accelerator(95 * GIB, 504e12),
}


def has_native_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and (torch.cpu._is_avx512_bf16_supported() or has_amx())


def has_float8(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9)


def has_amx() -> bool:
    return torch.cpu._is_amx_tile_supported()


def total_memory(device: torch.device) -> float:
    """Return all bytes, not the free ones: what is derived from it must come out the same when a run resumes."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    if device.type == "mps":
        return torch.mps.recommended_max_memory()
    container = Path("/sys/fs/cgroup/memory.max")
    limit = container.read_text().strip() if container.is_file() else ""
    return min(psutil.virtual_memory().total, int(limit) if limit.isdigit() else float("inf"))


def peak_memory(device: torch.device) -> int:
    """Return the most bytes that tensors have held on a GPU; on a CPU, the process's peak resident size."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


@functools.cache
def peak_flops(device: torch.device, dtype: torch.dtype, processes: int = 1) -> float:
    """Return the denominator of MFU: a known GPU's bf16 rate, or else a measured one. `processes` share a CPU."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    if known := next((spec for part, spec in ACCELERATORS.items() if part in name), None):
        return known.flops
    dtype = dtype if has_native_bf16(device) else torch.float32  # emulated bf16 is no device's best
    if device.type != "cpu":
        return _best_rate(torch.ones(4096, 4096, device=device, dtype=dtype), time.perf_counter)
    # One thread's CPU time does not run while the process is paused or waits for a core.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        one_core = _best_rate(torch.ones(1024, 1024, dtype=dtype), time.thread_time)
    finally:
        torch.set_num_threads(threads)
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return one_core * min(threads, cores / processes)


def _best_rate(matrix: torch.Tensor, clock: Callable[[], float]) -> float:
    seconds = []
    for _ in range(5):
        start = clock()
        (matrix @ matrix)[0, 0].item()
        seconds.append(clock() - start)
    return 2 * len(matrix) ** 3 / max(min(seconds), 1e-6)


def keep_freed_memory() -> None:
    """Have glibc reuse large blocks. It would return each to the kernel, and fault it in again every step."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        trim_threshold = -1
        mmap_threshold = -3
        libc.mallopt(mmap_threshold, 2**30)
        libc.mallopt(trim_threshold, 2**31 - 1)
