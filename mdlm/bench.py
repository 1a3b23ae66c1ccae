"""Time a training step: noising, forward, backward, clipping and the optimiser. Nothing is saved.

  mdlm bench model=small trainer.seq_len=512 trainer.batch_size=8 data.vocab_size=49152 output=bench.json
  mdlm bench hardware=a100x4 model=base trainer.seq_len=2048 trainer.batch_size=128

It takes train's keys, and uses random tokens of data.vocab_size unless data.path is given.
warmup= and timed= count the steps; output= names a JSON file for the figures.
"""

import json
import logging

from mdlm import outputs
from mdlm.config import command
from mdlm.train import LITERAL

log = logging.getLogger("mdlm.bench")


def bench(config: command.Config) -> None:
    output = outputs.claim(config.pop("output"), "output", mark=b'"tokens_per_s"')
    from mdlm.parallel import launch
    from mdlm.run import timing
    from mdlm.run.typed import apply_typed, typed_keys

    typed = typed_keys(command.job()[0])
    job = {key: config.pop(key) for key in ("warmup", "timed")}
    job |= {"config": apply_typed(config, typed), "real_data": "data.path" in typed}
    with launch.under_launcher(config["hardware"].get("nodes", 1)):
        hardware = timing.setup_of(job).hardware
        if launch.starts_processes(hardware):
            result = launch.start(timing.time_steps, job, hardware)
        else:
            result = timing.time_steps(job)
    log.info(
        f"{result['tokens_per_s']:,.0f} tokens/s, MFU {result['mfu']:.1%}, "
        f"peak memory {result['peak_memory_bytes'] / 2**30:.2f} GiB"
    )
    if output is not None:
        output.write_text(json.dumps(result, indent=2) + "\n")


if __name__ == "__main__":
    command.run("bench", bench, __doc__, (*LITERAL, "output"))
