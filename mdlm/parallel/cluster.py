"""What torchrun or Slurm says about this process, read from the environment."""

import os
import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Place:
    """One rank of a group that a launcher has already started."""

    rank: int
    size: int
    local_size: int
    gpu: int  # index among those that this process sees


def place(nodes: int = 1) -> Place | None:
    env = os.environ
    if "RANK" in env and "WORLD_SIZE" in env:
        local_rank = int(env.get("LOCAL_RANK", 0))
        local_size = int(env.get("LOCAL_WORLD_SIZE", 1))
        return Place(int(env["RANK"]), int(env["WORLD_SIZE"]), local_size, gpu=local_rank)
    tasks = int(env.get("SLURM_STEP_NUM_TASKS", 1))  # set by srun alone, not in the batch script around it
    if tasks == 1 or node_rank(nodes) is not None:
        return None
    local_size = -(-tasks // int(env.get("SLURM_STEP_NUM_NODES", 1)))
    has_own_gpu = "," not in env.get("CUDA_VISIBLE_DEVICES", ",") and "SLURM_GPUS_PER_TASK" in env
    gpu = 0 if has_own_gpu else int(env["SLURM_LOCALID"])
    return Place(int(env["SLURM_PROCID"]), tasks, local_size, gpu)


def node_rank(nodes: int) -> int | None:
    """Return this node's index if srun started one task on each, which then starts that node's ranks."""
    tasks, hosts = (int(os.environ.get(f"SLURM_STEP_NUM_{name}", 1)) for name in ("TASKS", "NODES"))
    if "RANK" in os.environ or not 1 < tasks == hosts == nodes:
        return None
    return int(os.environ["SLURM_PROCID"])


def is_only_task() -> bool:
    """Return False if torchrun or srun started this command several times over."""
    return int(os.environ.get("WORLD_SIZE") or os.environ.get("SLURM_STEP_NUM_TASKS", "1")) == 1


def is_first_task() -> bool:
    return is_only_task() or int(os.environ.get("RANK") or os.environ.get("SLURM_PROCID", "0")) == 0


def meeting_point() -> tuple[str, int]:
    """Return the host and port at which the ranks find each other."""
    host = os.environ.get("MASTER_ADDR") or first_host(os.environ.get("SLURM_STEP_NODELIST", "localhost"))
    job, step = (int(os.environ.get(f"SLURM_{name}_ID", 0)) for name in ("JOB", "STEP"))
    return host, int(os.environ.get("MASTER_PORT") or 20_000 + (job * 16 + step) % 10_000)


def first_host(host_list: str) -> str:
    """Return the first host of a Slurm list: `gpu03` of `gpu[03-06,09],big1`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", host_list).split(",")[0]
