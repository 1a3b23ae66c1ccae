"""A shuffle that is computed and never stored, so that it costs the same for a trillion items as for ten."""

import functools

from mdlm.core.rng import generator

_ROUNDS = 6
_WORD = 2**64 - 1


class Permutation:
    """A bijection of range(size): a Feistel network, applied again until the result falls in range.

    Black and Rogaway, "Ciphers with Arbitrary Finite Domains" (2002).
    """

    def __init__(self, size: int, keys: list[int]) -> None:
        self.size = size
        self._keys = keys
        self._half = max(2, ((size - 1).bit_length() + 1) // 2)

    def __getitem__(self, index: int) -> int:
        if not 0 <= index < self.size:
            raise IndexError(index)
        half, low = self._half, (1 << self._half) - 1
        while True:
            left, right = index >> half, index & low
            for key in self._keys:
                mixed = (right + key) * 0xBF58476D1CE4E5B9 & _WORD  # SplitMix64's multipliers
                mixed = (mixed ^ mixed >> 27) * 0x94D049BB133111EB & _WORD
                left, right = right, left ^ mixed >> (64 - half)
            index = left << half | right
            if index < self.size:
                return index


@functools.lru_cache(maxsize=1024)
def epoch_order(size: int, seed: int, source: str, epoch: int) -> Permutation:
    return Permutation(
        size, generator(seed, f"order of {source}", epoch).integers(2**63, size=_ROUNDS).tolist()
    )
