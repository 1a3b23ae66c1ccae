"""Time the samplers beside a plain loop: python benchmarks/sampling/speed.py

The plain loop is the one that LLaDA describes: the whole sequence and all logits at every step, and a token a step.
It and the default sampler reveal at random places, so they draw from the same distribution. The time does not depend
on the weights, which are random.
"""

import time
from collections.abc import Callable

import torch

from mdlm.config.command import compose
from mdlm.config.instantiate import instantiate
from mdlm.diffusion import Blocks, Factorization, WholeRow
from mdlm.models import Denoiser
from mdlm.parallel.devices import keep_freed_memory
from mdlm.sampling import Canvas, Even, Network, Sampler
from mdlm.vocabulary import Vocabulary

VOCABULARY, BLOCK_SIZE = 49_152, 16
TIMED_STEPS = 8  # of those that all cost the same
PROMPT_LENGTHS = [480, *[16] * 7]


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


@torch.no_grad()
def plain_loop(model: Denoiser, length: int, block_size: int) -> None:
    """It draws only at the revealed position, which spares it LLaDA's float64 noise on all the logits."""
    tokens = torch.full((1, length), model.vocabulary.mask_id)
    blocks = torch.arange(length) // block_size
    mask = None if block_size == length else (blocks[:, None] >= blocks)[None, None]
    for position in (blocks + torch.rand(length)).argsort()[:TIMED_STEPS]:
        logits = model.logits(model(tokens, mask=mask)[0])
        tokens[0, position] = logits[position].softmax(-1).multinomial(1)


def compare(model: Denoiser, factorization: Factorization, length: int) -> None:
    block_size = factorization.block_length(length)
    count = TIMED_STEPS if block_size == length else length  # later blocks cost more, so all are timed
    canvas = Canvas([0] * (length - count) + [None] * count)
    before = seconds(lambda: plain_loop(model, length, block_size))
    ours = count / seconds(lambda: Sampler().fill(Network(model, factorization, length), [canvas]))
    plain = 2 * TIMED_STEPS / (before + seconds(lambda: plain_loop(model, length, block_size)))
    print(
        f"{factorization}, {length} tokens: {ours:.1f} tokens/s, the plain loop {plain:.1f}: {ours / plain:.1f}×"
    )


def unequal_prompts(model: Denoiser, factorization: Factorization) -> None:
    network = Network(model, factorization, context=512)

    def fill(lengths: list[int]) -> float:
        canvases = [Canvas([0] * length + [None] * 32) for length in lengths]
        return seconds(lambda: Sampler(Even(8)).fill(network, canvases))

    together, apart = fill(PROMPT_LENGTHS), fill(PROMPT_LENGTHS[:1]) + fill(PROMPT_LENGTHS[1:])
    all_long = fill(PROMPT_LENGTHS[:1] * len(PROMPT_LENGTHS))
    print(
        f"{factorization}, unequal prompts: {together:.1f} s together, {apart:.1f} s apart, "
        f"{all_long:.1f} s if all were long"
    )


def main() -> None:
    keep_freed_memory()  # or the plain loop would pay for a page fault on its logits at every step
    vocabulary = Vocabulary(VOCABULARY, VOCABULARY)
    model = instantiate(compose("model/small")["model"] | {"rope_theta": 1e4}, "model", vocabulary=vocabulary)
    model.eval().initialise(seed=0)
    plain_loop(model, 64, 64)  # warms up
    for factorization in Blocks(BLOCK_SIZE), WholeRow():
        for length in 256, 512, 1024:
            compare(model, factorization, length)
        unequal_prompts(model, factorization)


if __name__ == "__main__":
    main()
