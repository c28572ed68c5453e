"""The random numbers behind a draw: a function of seed and step alone, so that no server keeps state for a caller.

With h the splitmix64 output function and arithmetic modulo 2^64, the i-th uniform number of a draw is

    u_i = ((h(h(h(seed) + step) + i) >> 12) + 0.5) / 2^52

This is a public contract (docs/api.md): a change would alter every seeded episode.
"""

import hashlib
import os
from typing import Any

import numpy as np

from actserve_policy.spaces import Array

_WRAP = 2**64 - 1
_GOLDEN = 0x9E3779B97F4A7C15
_FIRST = 0xBF58476D1CE4E5B9
_SECOND = 0x94D049BB133111EB
_AS_INTS = _GOLDEN, 30, _FIRST, 27, _SECOND, 31, _WRAP
_AS_ARRAYS = [np.array(number, np.uint64) for number in _AS_INTS]  # numpy takes longer to convert one than to use it
_FEW = 8  # up to this many numbers, Python's own integers are quicker than numpy's


def splitmix64(x: Any) -> Any:
    """Of an int, or of each element of a uint64 array."""
    golden, a, first, b, second, c, wrap = _AS_ARRAYS if type(x) is np.ndarray else _AS_INTS
    x = (x + golden) & wrap
    x = (x ^ (x >> a)) * first & wrap
    x = (x ^ (x >> b)) * second & wrap
    return x ^ (x >> c)


def uniform(seeds: Array, steps: Array, count: int, first: int = 0) -> Array:
    """[N, count] numbers strictly between 0 and 1, from u_first on, for [N] uint64 seeds and steps."""
    if len(seeds) == 1 and count <= _FEW:
        key = splitmix64(splitmix64(seeds.item()) + steps.item())
        return np.array([[_fraction(key + i) for i in range(first, first + count)]])
    keys = splitmix64(splitmix64(seeds) + steps)
    numbers: Array = _fraction(keys[:, None] + np.arange(first, first + count, dtype=np.uint64))
    return numbers


def _fraction(counter: Any) -> Any:
    return ((splitmix64(counter) >> 12) + 0.5) * 2.0**-52


def normal(seeds: Array, steps: Array, count: int, first: int = 0) -> Array:
    """[N, count] standard normal numbers: z_i = sqrt(-2 ln u_2i) cos(2 pi u_2i+1), counting from u_first."""
    u = uniform(seeds, steps, 2 * count, first)
    z: Array = np.sqrt(-2 * np.log(u[:, 0::2].copy())) * np.cos(2 * np.pi * u[:, 1::2])
    return z


def episode_seed(policy: str, episode_id: str) -> int:
    """The seed of a call that has none. It includes the name, so two policies in one episode draw independently."""
    return int.from_bytes(hashlib.sha256(f"{policy}:{episode_id}".encode()).digest()[:8])


def fresh_seeds(rows: int) -> Array:
    """Seeds for unseeded draws. They come from the system, so workers cannot share a random state."""
    return np.frombuffer(os.urandom(8 * rows), np.uint64)
