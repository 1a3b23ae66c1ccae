"""The CPU time that verifying a stored model takes, beside that of loading it: python benchmarks/verification.py"""

import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch

from mdlm.checkpoint.checksums import replacing
from mdlm.checkpoint.loading import load_model
from mdlm.checkpoint.model import TRANSFORMER, ModelConfig, meta_model, recipe_of, write_weights
from mdlm.diffusion import WholeRow
from mdlm.interop.locate import locate

MODEL = {"_target_": TRANSFORMER, "dim": 1024, "layers": 16, "heads": 16, "ff_dim": 2816}


def cpu_seconds(work: Callable[[], object]) -> float:
    seconds = []
    for _ in range(3):
        start = time.process_time()
        work()
        seconds.append(time.process_time() - start)
    return statistics.median(seconds)


def main() -> None:
    config = ModelConfig(MODEL, recipe_of(WholeRow()), 49152, 49152, 1024, has_tokenizer=False)
    parameters = meta_model(MODEL, config.vocabulary).named_parameters()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        with replacing(folder) as draft:
            write_weights(draft, ((name, torch.rand(parameter.shape)) for name, parameter in parameters))
            config.write(draft, None)
        gigabytes = (folder / "model.safetensors").stat().st_size / 1e9
        for name, work in (("Verifying", lambda: locate(folder)), ("Loading", lambda: load_model(folder))):
            seconds = cpu_seconds(work)
            print(f"{name} {gigabytes:.2f} GB: {seconds:.2f} s of CPU time, {gigabytes / seconds:.2f} GB/s")


if __name__ == "__main__":
    main()
