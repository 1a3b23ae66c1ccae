"""Time the default sampler beside a plain loop, with all logits and no cache: python benchmarks/sampling/plain_loop.py

Both reveal one token a forward pass, at a random place, so they draw from the same distribution.
"""

import time

import torch

from mdlm.config.command import compose
from mdlm.config.instantiate import instantiate
from mdlm.diffusion import Blocks, WholeRow
from mdlm.models import Denoiser
from mdlm.sampling import Canvas, Network, Sampler
from mdlm.vocabulary import Vocabulary

VOCABULARY, LENGTH, BLOCK_SIZE = 49_152, 256, 16
PLAIN_STEPS = 24  # each costs the same, so a few are enough


@torch.no_grad()
def plain_speed(model: Denoiser, block_size: int) -> float:
    """Only the revealed position is drawn from, which spares this loop most of LLaDA's cost for noise and softmax."""
    tokens = torch.full((1, LENGTH), model.vocabulary.mask_id)
    blocks = torch.arange(LENGTH) // block_size
    mask = None if block_size == LENGTH else (blocks[:, None] >= blocks)[None, None]
    order = (blocks + torch.rand(LENGTH)).argsort()
    start = time.perf_counter()
    for position in order[:PLAIN_STEPS]:
        logits = model.logits(model(tokens, mask=mask)[0])
        tokens[0, position] = logits[position].softmax(-1).multinomial(1)
    return PLAIN_STEPS / (time.perf_counter() - start)


def sampler_speed(network: Network) -> float:
    start = time.perf_counter()
    Sampler().fill(network, [Canvas([None] * LENGTH, 0)])
    return LENGTH / (time.perf_counter() - start)


def main() -> None:
    vocabulary = Vocabulary(VOCABULARY, VOCABULARY)
    model = instantiate(compose("model/small")["model"], "model", vocabulary=vocabulary).eval()
    model.initialise(seed=0)  # the time does not depend on the weights
    plain_speed(model, LENGTH)  # warms up
    for name, factorization in ("block", Blocks(BLOCK_SIZE)), ("mdlm", WholeRow()):
        block_size = factorization.block_length(LENGTH)
        before = plain_speed(model, block_size)
        ours = sampler_speed(Network(model, factorization, context=LENGTH))
        plain = (before + plain_speed(model, block_size)) / 2
        print(f"objective={name}: {ours:.1f} tokens/s, the plain loop {plain:.1f}: {ours / plain:.1f}×")


if __name__ == "__main__":
    main()
