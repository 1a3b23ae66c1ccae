"""`mdlm bench` on each rank: the trainer's own step, timed."""

import itertools
import statistics
from typing import Any

from mdlm.config.instantiate import validated
from mdlm.data import Corpus, load_tokenizer, random_corpus
from mdlm.errors import Count
from mdlm.parallel import launch
from mdlm.parallel.world import joined
from mdlm.training import summary
from mdlm.training.build import build_trainer, choose_plan
from mdlm.training.fit import explain_exhaustion
from mdlm.training.resolve import resolve
from mdlm.training.spec import make_spec

_LONG_RUN = 10**6  # steps: each `auto` of the hardware then chooses as it would for real training


def benchmark(
    config: dict[str, Any], overrides: list[str], warmup: int, timed: int, real_data: bool
) -> dict[str, Any]:
    config = config | {"run_dir": None, "hub": config["hub"] | {"repo_id": None}}  # it continues no run
    resolved = resolve(
        config, [*overrides, "hub.repo_id=null"], None if real_data else _random_corpus(config)
    )
    hardware = make_spec(resolved.config, resolved.corpus).hardware
    summary.show_derived(resolved.derived)
    resolved.config["trainer"]["steps"] = _LONG_RUN
    job = {"config": resolved.config, "warmup": warmup, "timed": timed, "real_data": real_data}
    if launch.starts_processes(hardware):
        return launch.start(_time_steps, job, hardware)
    return _time_steps(job)


def _random_corpus(config: dict[str, Any]) -> Corpus:
    data = config["data"]
    vocab_size = validated(data.get("vocab_size"), Count | None, "data.vocab_size")
    return random_corpus(vocab_size or load_tokenizer(data.get("tokenizer") or "bytes").vocab_size)


def _time_steps(job: dict[str, Any]) -> dict[str, Any]:
    spec = make_spec(job["config"], None if job["real_data"] else _random_corpus(job["config"]))
    with joined(spec.hardware, spec.dims) as world, explain_exhaustion():
        plan = choose_plan(spec, world)
        summary.show_execution(spec, plan, summary.describe_device(world.device))
        trainer = build_trainer(spec, world, plan)
        readings = []
        for step, batches in itertools.islice(
            trainer.meter.timed(trainer.steps()), job["warmup"] + job["timed"]
        ):
            trainer.update(step, batches)
            trainer.meter.count(step, batches)
            trainer.metrics()  # waits for the device
            readings.append(trainer.meter.read())
        readings = readings[job["warmup"] :]
        speeds = [reading["perf/tokens_per_s"] for reading in readings]
        mfus = [reading["perf/mfu"] for reading in readings if "perf/mfu" in reading]
        result = {
            "tokens_per_s": statistics.median(speeds),
            "tokens_per_s_range": [min(speeds), max(speeds)],
            "mfu": statistics.median(mfus) if len(mfus) == len(readings) else None,
            "peak_memory_bytes": world.max(int(readings[-1]["perf/peak_memory_bytes"])),
            "parameters": sum(parameter.numel() for parameter in spec.meta_model.parameters()),
            "device": summary.describe_device(world.device),
            "processes": world.size,
            "precision": spec.hardware.precision_name(plan.dtype),
            "compiled": plan.compiled,
            "loss": "cut" if plan.cut_loss else "chunked",
        }
        return world.gather(result)[0]
