"""What logging adds to a training step, in the real loop. Takes train's keys after its own options.

    python benchmarks/logging_overhead/overhead.py --output benchmarks/logging_overhead/results.json
    python benchmarks/logging_overhead/overhead.py tracker=[wandb,tensorboard] diagnostics=layers

Two whole runs differ by more than logging costs, so one run is timed from inside. Every step is logged, and all
the time outside `Trainer.update` counts as logging, with the diagnostics' hooks inside it and whatever processor
time the trackers' threads use. On a GPU the wait for the device counts as the step.
"""

import argparse
import json
import statistics
import tempfile
import time
from collections import Counter
from pathlib import Path
from unittest import mock

import torch

from mdlm.config.command import compose
from mdlm.config.overrides import TRAIN_LITERAL_KEYS
from mdlm.tracking import AsyncTracker
from mdlm.training import fit, summary
from mdlm.training.resolve import resolve
from mdlm.training.spec import make_spec
from mdlm.training.trainer import Trainer

KEYS = """recipe=shakespeare model=small trainer.batch_size=2 trainer.seq_len=256 trainer.steps=9 trainer.log_every=1
    trainer.eval_tokens=1 trainer.eval_draws=1 trainer.prompts=[] lr_schedule.warmup_steps=1 optimizer.lr=1e-3
    hardware.processes=1 hardware.compile=false"""


def measure(keys: list[str]) -> dict:
    spans, hooks, threads = [], Counter(), []
    update, attempt, found = Trainer.update, AsyncTracker._attempt, {}

    def timed_update(trainer, step, batches):
        start = time.perf_counter()
        update(trainer, step, batches)
        trainer.state.skipped.cpu()  # waits for the device
        spans.append((start, time.perf_counter()))
        found["device"] = summary.describe_device(trainer.world.device)

    def timed_attempt(tracker, call, trouble):
        start = time.thread_time()
        done = attempt(tracker, call, trouble)
        threads.append((tracker.name, time.thread_time() - start))
        return done

    def timing_hooks(owner, name):
        def register(self, hook, original=getattr(owner, name)):  # noqa: B008
            def timed(*arguments):
                start = time.perf_counter()
                hook(*arguments)
                hooks[len(spans)] += time.perf_counter() - start

            return original(self, timed)

        return mock.patch.object(owner, name, register)

    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(Trainer, "update", timed_update),
        mock.patch.object(AsyncTracker, "_attempt", timed_attempt),
        timing_hooks(torch.nn.Module, "register_forward_hook"),
        timing_hooks(torch.optim.Optimizer, "register_step_pre_hook"),
    ):
        overrides = [*KEYS.split(), f"run_dir={folder}", "hub.repo_id=null", *keys]
        config = compose("train", overrides, TRAIN_LITERAL_KEYS)
        spec = make_spec(resolve(config, overrides).config)
        fit.train_rank(spec, [])

    timed = range(1, len(spans) - 1)  # the first step warms up, and the last one validates and saves
    step = statistics.median(spans[i][1] - spans[i][0] - hooks[i] for i in timed)
    loop = statistics.mean(spans[i + 1][0] - spans[i][1] + hooks[i] for i in timed)
    # Less each tracker's first and last call, which open and close it.
    calls = [[seconds for whose, seconds in threads if whose == name][1:-1] for name in spec.trackers]
    background = sum(map(statistics.mean, calls))
    return {
        "keys": keys,
        "device": found["device"],
        "tokens_a_step": spec.trainer.batch_size * spec.trainer.seq_len,
        "step_ms": round(1000 * step, 1),
        "loop_ms": round(1000 * loop, 2),
        "background_ms": round(1000 * background, 2),
        "percent_of_a_logged_step": round(100 * (loop + background) / step, 2),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--output", type=Path, help="a JSON file, in which this setting's entry is replaced")
    parser.add_argument("keys", nargs="*")
    options = parser.parse_args()
    result = measure(options.keys)
    print(json.dumps(result, indent=2))
    if options.output:
        earlier = json.loads(options.output.read_text()) if options.output.exists() else []
        results = [entry for entry in earlier if entry["keys"] != result["keys"]] + [result]
        options.output.write_text(json.dumps(results, indent=2) + "\n")
