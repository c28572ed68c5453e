"""Actions as leaves, each an [N, ...] array."""

import numpy as np

from actserve_policy.spaces import Array

_TOLERANCE = 1e-4
"""Continuous actions that differ by less than this, in all or as a share of their size, are the same."""


def same_actions(first: list[Array], second: list[Array]) -> Array:
    """[N] booleans: the rows in which every leaf agrees."""
    same = np.ones(len(first[0]), bool)
    for one, other in zip(first, second, strict=True):
        equal = np.isclose(one, other, _TOLERANCE, _TOLERANCE) if one.dtype.kind == "f" else one == other
        same &= equal.reshape(len(same), -1).all(axis=1)
    return same
