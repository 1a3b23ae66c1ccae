"""Time 512 tokens from a block model at model=small, with and without the key-value cache.

python benchmarks/sampling/cache_speed.py VOCABULARY BATCH_SIZE STEPS
"""

import json
import sys
import time
from pathlib import Path

import torch

from mdlm.config.command import compose
from mdlm.config.instantiate import instantiate
from mdlm.diffusion import Blocks
from mdlm.sampling import Canvas, Even, ExactCache, Network, NoCache, Sampler
from mdlm.vocabulary import Vocabulary

TOKENS, BLOCK_SIZE = 512, 16
RESULTS = Path(__file__).with_suffix(".json")


def timed(network: Network, sampler: Sampler, batch_size: int, length: int) -> tuple[float, list[list[int]]]:
    canvases, start = [Canvas([None] * length, index) for index in range(batch_size)], time.perf_counter()
    sampler.fill(network, canvases)
    return time.perf_counter() - start, [canvas.tokens.tolist() for canvas in canvases]


def main(vocabulary: int, batch_size: int, steps: int) -> None:
    model = instantiate(
        compose("model/small")["model"], "model", vocabulary=Vocabulary(vocabulary, vocabulary)
    )
    model.initialise(seed=0)  # the time does not depend on the weights
    network = Network(model.eval(), Blocks(BLOCK_SIZE), context=TOKENS)
    cached, uncached = (
        Sampler(Even(steps), cache=cache, block_size=None) for cache in (ExactCache(), NoCache())
    )
    timed(network, cached, batch_size, BLOCK_SIZE)  # warms up
    runs = [timed(network, sampler, batch_size, TOKENS) for sampler in (cached, uncached, cached)]
    (before, tokens), (slow, uncached_tokens), (after, _) = runs
    result = {
        "threads": torch.get_num_threads(),
        "uncached_seconds": round(slow, 2),
        "cached_seconds": [round(before, 2), round(after, 2)],
        "speed_up": round(2 * slow / (before + after), 2),
        "same_tokens": tokens == uncached_tokens,
    }
    print(result)
    results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    results[f"vocabulary {vocabulary}, batch size {batch_size}, steps {steps}"] = result
    RESULTS.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
