"""Counter-based randomness: every draw is addressed by what it is for, so there is no state to save."""

import hashlib

import numpy as np


def generator(seed: int, purpose: str, *address: int) -> np.random.Generator:
    """Return the generator for one purpose at an address of up to three numbers, such as (step, sequence)."""
    name = int.from_bytes(hashlib.blake2b(purpose.encode(), digest_size=8).digest(), "little")
    # Philox counts in the first word, so streams at different addresses never meet.
    counter = np.zeros(4, np.uint64)
    counter[1 : 1 + len(address)] = address
    return np.random.Generator(np.random.Philox(key=np.array([seed, name], np.uint64), counter=counter))
