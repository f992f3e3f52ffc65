"""cuRAND's Philox4x32-10 states, computed on the host so that no kernel of ours is needed."""

import numpy as np

from mxshim.tensor import Array

COUNT = 32768
# A state is 16 words: the counter, four outputs, the key, and then fields that start as zero.
_WORDS, _COUNTER, _OUTPUT, _KEY = 16, 0, 4, 8
SIZE = COUNT * _WORDS * 4
# From Salmon, Moraes, Dror and Shaw, "Parallel Random Numbers: As Easy as 1, 2, 3" (2011).
_ROUNDS, _MULTIPLIERS, _KEY_STEPS = 10, (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85)


def states(seed: int, first: int = 0) -> Array:
    """Return COUNT states, where state i is what `curand_init(seed, first + i, 0)` gives."""
    key = [seed & 0xFFFFFFFF, seed >> 32]
    words = np.zeros((COUNT, _WORDS), np.uint32)
    words[:, _COUNTER + 2] = np.arange(first, first + COUNT)
    words[:, _KEY : _KEY + 2] = key
    a, b, c, d = words[:, _COUNTER : _COUNTER + 4].T
    for _ in range(_ROUNDS):
        (low_a, high_a), (low_c, high_c) = map(_multiply, (a, c), _MULTIPLIERS)
        a, b, c, d = high_c ^ b ^ np.uint32(key[0]), low_c, high_a ^ d ^ np.uint32(key[1]), low_a
        key = [(word + step) & 0xFFFFFFFF for word, step in zip(key, _KEY_STEPS, strict=True)]
    words[:, _OUTPUT : _OUTPUT + 4] = np.stack([a, b, c, d], axis=1)
    return words


def _multiply(words: Array, multiplier: int) -> Array:
    """Return the products' low words, and their high ones."""
    return np.multiply(words, multiplier, dtype="<u8").view("<u4").reshape(-1, 2).T
