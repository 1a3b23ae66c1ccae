"""The figures of docs/scaling.md and docs/checkpoints.md, on the CPU.

python benchmarks/scaling/measure.py state     parameter and optimiser memory on each rank
python benchmarks/scaling/measure.py dry       a dry run's peak beside a real step's
python benchmarks/scaling/measure.py save      how long a save holds training up
"""

import json
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

from mdlm.checkpoint.saver import CheckpointSaver, Description
from mdlm.config.command import compose
from mdlm.data import random_corpus
from mdlm.parallel import launch, shards
from mdlm.parallel.world import DistContext, joined
from mdlm.training import dry_run
from mdlm.training.build import build_trainer, choose_plan
from mdlm.training.description import model_config
from mdlm.training.resolve import resolve
from mdlm.training.spec import RunSpec, make_spec

SMALL = ["model=small", "hardware=cpu", "hardware.compile=false", "trainer.seq_len=256"]


def spec_of(keys: list[str]) -> RunSpec:
    keys = [*SMALL, *keys]
    resolved = resolve(compose("train", keys), keys, random_corpus(49_152))
    return make_spec(resolved.config, resolved.corpus)


def on_ranks(function: Any, keys: list[str]) -> Any:
    hardware = spec_of(keys).hardware
    return launch.start(function, keys, hardware) if hardware.ranks > 1 else function(keys)


def allocator_peak(events: list[dict[str, Any]]) -> int:
    """Return the peak bytes in the profiler's record of every allocation.

    It does not see gloo's threads free their scratch buffers, so those count only at the moment when they are made.
    """
    collectives = [(e["ts"], e["ts"] + e["dur"]) for e in events if e.get("name", "").startswith("c10d::")]
    live: dict[int, int] = {}
    peak = 0
    for event in sorted((e for e in events if e.get("name") == "[memory]"), key=lambda e: e["ts"]):
        address, size = event["args"]["Addr"], event["args"]["Bytes"]
        live[address] = max(size, 0)
        peak = max(peak, sum(live.values()))
        if size < 0 or any(start <= event["ts"] <= end for start, end in collectives):
            del live[address]
    return peak


def memory(keys: list[str]) -> dict[str, Any]:
    """Return the fullest rank's bytes of state, and the peak of its allocator over building the model and two steps."""
    spec = spec_of(keys)
    with joined(spec.hardware, spec.dims) as world, tempfile.NamedTemporaryFile(suffix=".json") as trace:
        plan = choose_plan(spec, world)
        with torch.profiler.profile(profile_memory=True) as profile:
            trainer = build_trainer(spec, world, plan)
            for step in (1, 1):
                trainer.update(step, trainer.loader.batches(step))
        profile.export_chrome_trace(trace.name)
        peak = allocator_peak(json.loads(Path(trace.name).read_text())["traceEvents"])
        slots = [value for slots in trainer.state.optimizer.state.values() for value in slots.values()]
        state = sum(shards.local(tensor).nbytes for tensor in [*trainer.state.model.weights.values(), *slots])
        return {"state": max(world.gather(state)), "peak": max(world.gather(peak))}


def state() -> None:
    one = None
    for ranks in (1, 2, 3, 4):
        held = on_ranks(
            memory, [f"hardware.processes={ranks}", "trainer.batch_size=4", "trainer.seq_len=16"]
        )["state"]
        one = one or held
        print(f"{ranks} rank(s): {held / 2**20:.1f} MiB each, {held / one:.3f} of one rank's", flush=True)


def dry_peak() -> None:
    for line in (
        "trainer.batch_size=8",
        "trainer.batch_size=8 hardware.processes=2 hardware.micro_batch_size=2",
        "trainer.batch_size=8 hardware.processes=2 hardware.activation_checkpoint=full hardware.precision=fp32",
        "trainer.batch_size=8 hardware.processes=2 hardware.mesh.tensor=2",
        "trainer.batch_size=8 hardware.processes=2 hardware.mesh.context=2",
        "trainer.batch_size=8 hardware.processes=2 hardware.mesh.pipeline=2",
    ):
        spec = spec_of(line.split())
        plan = choose_plan(spec, DistContext(torch.device("cpu")))
        planned = dry_run.peak_memory(spec, plan).bytes
        real = on_ranks(memory, line.split())["peak"]
        print(
            f"{line}: planned {planned / 2**20:.0f} MiB, real {real / 2**20:.0f} MiB, {planned / real - 1:+.1%}",
            flush=True,
        )


def save() -> None:
    """Training takes one core, leaving one for the saving thread, as a GPU run leaves the host's."""
    torch.set_num_threads(1)
    spec = spec_of(["trainer.batch_size=1", "optimizer=adamw"])
    with joined(spec.hardware) as world, tempfile.TemporaryDirectory() as root:
        plan = choose_plan(spec, world)
        trainer = build_trainer(spec, world, plan)
        batches = trainer.loader.batches(1)
        description = Description(model_config(spec), None, {}, [])
        saver = CheckpointSaver(Path(root), [], spec.save, trainer.state, description)
        times: dict[str, list[tuple[float, float]]] = {"none": [], "synchronous": [], "background": []}
        for turn in range(4):
            for index, kind in enumerate(times):
                step, start = (3 * turn + index + 1) * spec.save.every, time.perf_counter()
                if kind != "none":
                    saver.save(step, None, wait=kind == "synchronous")
                blocked = time.perf_counter() - start
                for _ in range(3):
                    trainer.update(1, batches)
                saver.wait()
                times[kind].append((blocked, time.perf_counter() - start))
        saver.close()
    base = statistics.median(total for _, total in times.pop("none")[1:])
    for kind, turns in times.items():
        blocked, total = (statistics.median(column) for column in zip(*turns[1:], strict=True))
        print(f"{kind}: blocks for {blocked:.3f} s, adds {total - base:.3f} s to three steps of {base:.2f} s")


if __name__ == "__main__":
    import measure  # so that the ranks can find these functions by name

    {"state": measure.state, "dry": measure.dry_peak, "save": measure.save}[sys.argv[1]]()
