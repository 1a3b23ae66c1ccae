"""Time a training step: noising, forward, backward, clipping and the optimiser. Nothing is saved.

  mdlm bench model=small trainer.seq_len=512 trainer.batch_size=8 data.vocab_size=49152 output=bench.json
  mdlm bench hardware=a100x4 model=base trainer.seq_len=2048 trainer.batch_size=128

It takes train's keys, and names those that do not shape a step.
It uses random tokens of data.vocab_size unless data.path is given.
warmup= and timed= count the steps; output= names a JSON file for the figures.
"""

import json
import logging

from mdlm.config import command
from mdlm.config.instantiate import validated
from mdlm.config.mistakes import idle_keys, refuse_idle
from mdlm.config.overrides import TRAIN_LITERAL_KEYS
from mdlm.core import outputs
from mdlm.errors import Count, Natural

log = logging.getLogger("mdlm.bench")

_OF_A_RUN = """run_dir name group tags resume_optimizer start_step allow_changes planned_mfu
    save hub tracker diagnostics sampler grid""".split()  # noqa: SIM905
_OF_A_STEP = ("batch_size", "seq_len", "grad_clip", "ema_decay")  # in `trainer`
_OF_RANDOM_TOKENS = ("path", "vocab_size", "tokenizer")  # in `data`


def bench(config: command.Config) -> None:
    overrides = command.job().overrides
    idle = [*_OF_A_RUN, *(f"trainer.{key}" for key in config["trainer"] if key not in _OF_A_STEP)]
    if config["dry_run"]:
        refuse_idle(overrides, ["dry_run"], "bench only times real steps")
    real_data = any(word.lstrip("+").startswith("data.path=") for word in {*overrides} - {"data.path=null"})
    if not real_data:
        idle += [f"data.{key}" for key in config["data"] if key not in _OF_RANDOM_TOKENS]
    if typed := ", ".join(idle_keys(overrides, idle)):  # no error, so that a run's own line can be timed
        tokens = "the data" if real_data else "random tokens"
        log.warning(f"bench times warmup= and timed= steps on {tokens}, so these have no effect: {typed}.")
    warmup = validated(config.pop("warmup"), Natural, "warmup")
    timed = validated(config.pop("timed"), Count, "timed")
    output = outputs.claim(config.pop("output"), "output", mark=b'"tokens_per_s"')
    # These import torch, which a refused command need not wait for.
    from mdlm.parallel import launch
    from mdlm.training.benchmark import benchmark

    with launch.under_launcher(config["hardware"].get("nodes", 1)):
        result = benchmark(config, overrides, warmup, timed, real_data)
    mfu = "not known" if result["mfu"] is None else f"{result['mfu']:.1%}"
    log.info(
        f"{result['tokens_per_s']:,.0f} tokens/s, MFU {mfu}, "
        f"peak memory {result['peak_memory_bytes'] / 2**30:.2f} GiB"
    )
    if output is not None:
        output.write_text(json.dumps(result, indent=2) + "\n")


if __name__ == "__main__":
    command.run("bench", bench, __doc__, (*TRAIN_LITERAL_KEYS, "output"))
