"""The random numbers behind a draw: a function of seed and step alone, so that no server keeps state for a caller.

With h the splitmix64 output function and arithmetic modulo 2^64, the i-th uniform number of a draw is

    u_i = ((h(h(h(seed) + step) + i) >> 12) + 0.5) / 2^52

This is a public contract (docs/api.md): a change would alter every seeded episode.
"""

import os

import numpy as np

from actserve_policy.spaces import Array

_GAMMA, _FIRST, _SECOND = np.uint64(0x9E3779B97F4A7C15), np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)


def splitmix64(x: Array) -> Array:
    x = x + _GAMMA
    x = (x ^ (x >> 30)) * _FIRST
    x = (x ^ (x >> 27)) * _SECOND
    mixed: Array = x ^ (x >> 31)
    return mixed


def uniform(seeds: Array, steps: Array, count: int) -> Array:
    """[N, count] numbers strictly between 0 and 1, from [N] uint64 seeds and steps."""
    keys = splitmix64(splitmix64(seeds) + steps)
    bits = splitmix64(keys[:, None] + np.arange(count, dtype=np.uint64))
    return ((bits >> 12) + 0.5) * 2.0**-52


def normal(seeds: Array, steps: Array, count: int) -> Array:
    """[N, count] standard normal numbers: z_i = sqrt(-2 ln u_2i) cos(2 pi u_2i+1)."""
    u = uniform(seeds, steps, 2 * count)
    z: Array = np.sqrt(-2 * np.log(u[:, 0::2].copy())) * np.cos(2 * np.pi * u[:, 1::2])
    return z


def fresh_seeds(rows: int) -> Array:
    """Seeds for unseeded draws. They come from the system, so workers cannot share a random state."""
    return np.frombuffer(os.urandom(8 * rows), np.uint64)
